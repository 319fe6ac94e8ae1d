"""Tempered: the weights of far-apart modes, and the ladder by itself."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from benchmarks.hard_targets import SEVERAL_MODES, WEIGHTS
from pyro_samplers import (
    MCMC,
    SGLD,
    SIR,
    Gibbs,
    Langevin,
    MetropolisHastings,
    PlainLangevin,
    SamplingWarning,
    Tempered,
)
from pyro_samplers.warmup import constants
from tests.checks import assert_moments, assert_probability
from tests.running import draws_of, run, standard_normal

pytestmark = pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")


def mixture(weights, locations, widths):
    modes = dist.Normal(locations, widths[:, None]).to_event(1)
    pyro.sample("v", dist.MixtureSameFamily(dist.Categorical(weights), modes))


@pytest.mark.parametrize(
    "kernel_class, size, options",
    [
        (SIR, 1, {"driver": pyro.infer.MCMC}),
        (MetropolisHastings, 5, {"num_chains": 2}),
        (Langevin, 20, {"num_chains": 2}),
    ],
)
def test_modes_of_unequal_mass_and_width(kernel_class, size, options):
    kernel = Tempered(kernel_class(SEVERAL_MODES[f"two_modes_{size}d"].model))
    mcmc = run(kernel, draws=2000, warmup=1000, **options)
    v = draws_of(mcmc, "v")
    assert kernel.backend == "native"
    assert_probability(v[..., 0] < 0, WEIGHTS[0])
    assert_moments(torch.where(v < 0, (v + 10) / 0.5, (v - 10) / 2), 0.0, 1.0)
    report = {name: chains.get("chain 0") for name, chains in mcmc.diagnostics().items()}
    betas, rates = report["inverse temperatures"], report["swap rates"]
    assert report["modes"] == 2 and betas == sorted(betas, reverse=True)
    assert (betas[0], betas[-1], len(rates)) == (1, 0, len(betas) - 1)
    assert 0.3 < min(rates) and max(rates) - min(rates) < 0.25


def hidden_modes(form):
    """In 20 dimensions, the widest mode's tail covers the two others almost up to their rims."""
    weights, widths = torch.tensor([0.15, 0.55, 0.3]), torch.tensor([0.2, 2.0, 0.4])[:, None]
    centres, widths = 40 * torch.rand(3, 20) - 20, widths * (torch.rand(3, 20) + 0.5)
    modes = dist.Normal(centres, widths).to_event(1)

    def model():
        if form == "label":
            pyro.sample("noise", dist.Bernoulli(torch.tensor([0.5, 0.8])).to_event(1))
            label = pyro.sample("label", dist.Categorical(weights))
            pyro.sample("v", dist.Normal(centres[label], widths[label]).to_event(1))
            return
        v = pyro.sample("v", dist.ImproperUniform(dist.constraints.real, (), (20,)))
        a, b, c = terms = modes.log_prob(v) + weights.log()
        pyro.factor("f", terms.logsumexp(0) if form == "sum" else a.logaddexp(b.logaddexp(c)))

    return model, weights, lambda v: modes.log_prob(v[..., None, :]).argmax(-1)


@pytest.mark.parametrize(
    "form, kernel_class", [("sum", Langevin), ("pairs", SIR), ("label", MetropolisHastings)]
)
def test_narrow_modes_in_the_tail_of_a_wide_one(form, kernel_class):
    model, weights, mode_of = hidden_modes(form)
    mcmc = run(Tempered(kernel_class(model)), draws=1500, warmup=500)
    assert mcmc.diagnostics()["modes"]["chain 0"] == 3
    for mode, weight in enumerate(weights.tolist()):
        assert_probability(mode_of(draws_of(mcmc, "v")) == mode, weight)
    if form == "label":
        assert_probability(draws_of(mcmc, "noise")[..., 1] == 1, 0.8)


@pytest.mark.parametrize("seed", range(1, 5))
def test_modes_that_a_label_picks_are_fitted_apart(seed):
    pyro.set_rng_seed(seed)
    mcmc = run(Tempered(MetropolisHastings(hidden_modes("label")[0])), draws=1, warmup=500)
    assert mcmc.diagnostics()["modes"]["chain 0"] == 3


@pytest.mark.parametrize("kernel_class, driver", [(Langevin, MCMC), (SIR, pyro.infer.MCMC)])
def test_a_lone_chain_warns_of_a_mode_that_warm_up_saw(kernel_class, driver):
    locations = torch.tensor([[-10.0] * 3, [10.0] * 3])
    arguments = torch.tensor([0.4, 0.6]), locations, torch.tensor([1.0, 1.2])
    with pytest.warns(SamplingWarning, match="another mode.*Use Tempered"):
        run(kernel_class(mixture), *arguments, draws=500, driver=driver)


def test_a_rival_on_a_peak_of_no_mass_raises_no_alarm():
    def model():  # the starts near the origin climb to the light mode
        mixture(torch.tensor([1e-3, 1]), torch.tensor([[-1.0] * 3, [9.0] * 3]), torch.ones(2))

    mcmc = run(Langevin(model), draws=500, initial_params={"v": torch.full((3,), 9.0)})
    assert_moments(draws_of(mcmc, "v"), 9.0, 1.0)


def test_a_spike_inside_a_slab():
    arguments = torch.tensor([0.4, 0.6]), torch.zeros(2, 10), torch.tensor([0.01, 1.0])
    mcmc = run(Tempered(Langevin(mixture)), *arguments, draws=2000, warmup=1000)
    assert_probability(draws_of(mcmc, "v").norm(dim=-1) < 0.2, 0.4)


def test_the_ladder_alone_weighs_a_mode_that_the_search_missed(monkeypatch):
    monkeypatch.setattr(constants, "THOROUGH", (1, 0, 0))
    arguments = torch.tensor([0.4, 0.6]), torch.tensor([[-6.0], [6.0]]), torch.tensor([0.6, 1.0])
    mcmc = run(Tempered(Langevin(mixture)), *arguments, warmup=1000)
    assert mcmc.diagnostics()["modes"]["chain 0"] == 1
    assert_probability(draws_of(mcmc, "v") < 0, 0.4)


def test_a_potential_with_no_gradient():
    def potential(params):
        x = params["x"].detach()
        return -torch.logaddexp(-2 * (x - 9) ** 2, -((x + 9) ** 2) / 2)

    kernel = Tempered(MetropolisHastings(potential_fn=potential))
    mcmc = run(kernel, warmup=1000, initial_params={"x": torch.tensor(9.0)})
    assert_probability(draws_of(mcmc, "x") > 0, 1 / 3)


def test_a_cold_ising_lattice_takes_both_signs():
    def lattice():
        spins = 2 * pyro.sample("up", dist.Bernoulli(0.5).expand([3, 3]).to_event(2)) - 1
        pyro.factor("energy", (spins * (2 * spins.roll(1, 0) + 2 * spins.roll(1, 1) + 0.1)).sum())

    # One flipped spin costs a factor e^-16, so only the two aligned states count.
    mcmc = run(Tempered(Gibbs(lattice)), draws=2000, warmup=500)
    assert_probability(draws_of(mcmc, "up")[..., 0, 0] == 1, 1 / (1 + math.exp(-1.8)))


def test_too_few_temperatures_warn():
    kernel = Tempered(Langevin(SEVERAL_MODES["two_modes_20d"].model), num_temperatures=2)
    with pytest.warns(SamplingWarning, match="almost never swap.*num_temperatures"):
        run(kernel, draws=200)


@pytest.mark.parametrize(
    "kernel",
    [
        Langevin,
        standard_normal,
        *[k(standard_normal) for k in (PlainLangevin, SGLD, pyro.infer.NUTS)],
    ],
)
def test_only_exact_kernels_of_ours(kernel):
    with pytest.raises(ValueError, match="one of our exact kernels"):
        Tempered(kernel)


def test_one_temperature_is_no_ladder():
    with pytest.raises(ValueError, match="num_temperatures must be an integer of at least 2"):
        Tempered(SIR(standard_normal), num_temperatures=1)
