"""Discrete latents, under every exact kernel."""

import itertools
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import config_enumerate
from pyro.infer.autoguide import init_to_value
from pyro.ops.indexing import Vindex

from pyro_samplers import (
    NUTS,
    SIR,
    Gibbs,
    Langevin,
    MetropolisHastings,
    ModelError,
    PlainLangevin,
    SamplingWarning,
    proposals,
    to_arviz,
)
from pyro_samplers.proposals import discrete
from pyro_samplers.warmup import windows
from tests.checks import Biased, assert_mean, assert_moments, assert_probability
from tests.running import draws_of, each_backend, each_driver, run

each_kernel = pytest.mark.parametrize(
    "kernel_class", [Gibbs, Langevin, NUTS, MetropolisHastings, SIR]
)
T = torch.tensor


def assert_joint(mcmc, log_weight, ranges):
    """``ranges`` has the values of each element, over the flattened sites in sorted order."""
    sites = mcmc.get_samples(group_by_chain=True)
    draws = torch.cat([x.reshape(*x.shape[:2], -1) for _, x in sorted(sites.items())], -1)
    states = T(list(itertools.product(*ranges)), dtype=draws.dtype)
    for state, chance in zip(
        states, torch.stack([log_weight(x) for x in states]).softmax(0), strict=True
    ):
        hits = (draws == state).all(-1)
        if chance == 0:
            assert not hits.any()
        elif chance > 0.003:
            assert_probability(hits, float(chance), f"P({state.tolist()})")


def thinned_count():
    n = pyro.sample("n", dist.Poisson(10.0))
    pyro.sample("seen", dist.Binomial(n, 0.5), obs=T(3.0))


def category():
    z = pyro.sample("z", dist.Categorical(T([0.2, 0.3, 0.5])))
    pyro.sample("y", dist.Bernoulli(T([0.9, 0.5, 0.1])[z]), obs=T(1.0))


def signs(count):
    with pyro.plate("rows", count):
        z = pyro.sample("z", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(2 * z - 1, 1.0), obs=torch.ones(count))


def ring_energy(bits):
    spins = 2 * bits - 1
    return 0.5 * spins * spins.roll(1)


def ring(count, summed):
    with pyro.plate("sites", count):
        bits = pyro.sample("bits", dist.Bernoulli(0.5))
    pyro.factor("bonds", ring_energy(bits).sum() if summed else ring_energy(bits))


def switched_mean():
    """Given y = 1: z has odds N(1; 2, √2) / N(1; -1, √2), and x | z is N((1 + mean) / 2, √½)."""
    z = pyro.sample("z", dist.Bernoulli(0.5))
    x = pyro.sample("x", dist.Normal(T([-1.0, 2.0])[z.long()], 1.0))
    pyro.sample("y", dist.Normal(x, 1.0), obs=T(1.0))


def assert_switched_mean(mcmc):
    chance = 1 / (1 + math.exp(-0.75))
    assert_probability(draws_of(mcmc, "z"), chance)
    sd = math.sqrt(0.5 + 2.25 * chance * (1 - chance))
    assert_moments(draws_of(mcmc, "x"), 1.5 * chance, sd)
    assert_moments(draws_of(mcmc, "x") - 1.5 * draws_of(mcmc, "z"), 0.0, math.sqrt(0.5))


@each_kernel
def test_count(kernel_class):
    kernel = kernel_class(thinned_count)
    assert_moments(draws_of(run(kernel), "n") - 3, 5.0, math.sqrt(5))
    assert kernel.backend == "native"


@each_kernel
def test_category_as_an_index(kernel_class):
    kernel = kernel_class(category)
    assert_joint(run(kernel), lambda z: T([0.18, 0.15, 0.05])[z.long()].log().sum(), [range(3)])
    assert kernel.backend == "native"


@each_kernel
def test_beside_a_continuous_site(kernel_class):
    assert_switched_mean(run(kernel_class(switched_mean)))


@each_driver
def test_torch_back_end(driver):
    kernel = Langevin(switched_mean, backend="torch", thinning=1)
    assert_switched_mean(run(kernel, draws=600, warmup=40, driver=driver))


def test_a_plate_is_drawn_at_once():
    mcmc = run(Gibbs(signs, thinning=1), 1000, draws=200)
    assert_probability(draws_of(mcmc, "z").reshape(1, -1), 0.8808)
    assert mcmc.diagnostics()["sample stats"]["chain 0"]["n_steps"].max() == 3


@pytest.mark.parametrize("summed", [True, False])
def test_ring_of_four(summed):
    mcmc = run(Gibbs(ring), 4, summed, draws=8000)
    spins = 2 * draws_of(mcmc, "bits") - 1
    assert_mean((spins * spins.roll(1, -1)).mean(-1), 0.5363)
    assert_joint(mcmc, lambda bits: ring_energy(bits).sum(), [range(2)] * 4)


@each_backend
def test_neighbours_fall_into_groups(backend):
    kernel = Gibbs(ring, backend=backend, thinning=1)
    assert "6 in 2 independent" in kernel.describe(6, False)
    assert "6 one at a time" in kernel.describe(6, True)
    spins = 2 * draws_of(run(kernel, 6, False, draws=500, warmup=20), "bits") - 1
    bond = math.tanh(0.5)
    assert_mean((spins * spins.roll(1, -1)).mean(-1), (bond + bond**5) / (1 + bond**6))


def test_a_long_ring_is_grouped_without_probing_each_element():
    kernel = Gibbs(ring, thinning=1)
    assert "5001 in 3 independent" in kernel.describe(5001, False)
    spins = 2 * draws_of(run(kernel, 5001, False, draws=300, warmup=20), "bits") - 1
    assert_mean((spins * spins.roll(1, -1)).mean(-1), math.tanh(0.5))


def no_two_neighbours(bits):
    return torch.where(bits * bits.roll(1) > 0, -math.inf, 0.7 * bits)


def test_hard_constraints():
    def model():
        bits = pyro.sample("bits", dist.Bernoulli(0.5).expand([6]).to_event(1))
        pyro.factor("apart", no_two_neighbours(bits))

    assert_joint(
        run(Gibbs(model), draws=8000), lambda x: no_two_neighbours(x).sum(), [range(2)] * 6
    )


@pytest.mark.parametrize("tested", [True, False])
def test_independence_wrongly_found_stays_exact(monkeypatch, tested):
    def one_group(probe, sites):
        places = np.arange(4)
        return np.zeros(4, int), np.concatenate([places, np.full(4, 4), places])[None]

    monkeypatch.setattr(discrete, "find_groups", one_group)
    if not tested:
        monkeypatch.setattr("pyro_samplers.transitions.sweep.acceptance_of", torch.ones_like)
    kernel = Gibbs(ring, thinning=1, backend="torch")
    spins = 2 * draws_of(run(kernel, 4, False, draws=1500, warmup=0), "bits") - 1
    if tested:
        assert_mean((spins * spins.roll(1, -1)).mean(-1), 0.5363)
    else:
        with pytest.raises(Biased):
            assert_mean((spins * spins.roll(1, -1)).mean(-1), 0.5363)


P = T([0.2, 0.3, 0.5])
FAMILIES = {
    "Bernoulli": dist.Bernoulli(0.3),
    "Categorical": dist.Categorical(P),
    "OneHotCategorical": dist.OneHotCategorical(T([0.2, 0.35, 0.45])),
    "Binomial": dist.Binomial(T([3.0, 9.0, 500.0]), 0.4),
    "Poisson": dist.Poisson(T([0.5, 30.0, 1e6])),
    "Geometric": dist.Geometric(0.1),
    "NegativeBinomial": dist.NegativeBinomial(4.0, 0.7),
    "Multinomial": dist.Multinomial(10, P),
    "DirichletMultinomial": dist.DirichletMultinomial(5 * P, 12),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_family_plated_and_as_an_event(family):
    fn = FAMILIES[family]
    fn = fn.expand([3]) if not fn.batch_shape else fn
    dtype = fn.sample().dtype

    def model():
        with pyro.plate("rows", 3):
            plated = pyro.sample("plated", fn)
        pyro.sample("event", fn.to_event(1))
        assert plated.dtype == dtype

    kernel = Gibbs(model, backend="native")
    mcmc = run(kernel)
    mean, variance = (1.3, 0.61) if family == "Categorical" else (fn.mean, fn.variance)
    for name in ("plated", "event"):
        assert_moments(draws_of(mcmc, name), mean, variance**0.5)
        assert to_arviz(mcmc)["posterior"][name].dtype == np.int64
    mcmc.summary()


@pytest.mark.parametrize(
    "fn",
    [
        dist.ZeroInflatedPoisson(T(30.0), gate=T(0.4)),
        dist.ZeroInflatedPoisson(T([2.0, 30.0, 60.0]), gate=T(0.4)),
        dist.MixtureSameFamily(dist.Categorical(T([0.3, 0.7])), dist.Poisson(T([2.0, 50.0]))),
    ],
    ids=["alone", "plated", "mixture"],
)
def test_counts_with_modes_far_apart(fn):
    mcmc = run(Gibbs(lambda: pyro.sample("n", fn), backend="native"))
    assert_moments(draws_of(mcmc, "n"), fn.mean, fn.variance.sqrt())


def test_a_support_that_depends_on_a_count():
    def model():
        n = pyro.sample("n", dist.Poisson(4.0))
        k = pyro.sample("k", dist.Binomial(n, 0.5))
        assert 0 <= k <= n and k == k.floor() and n == n.floor()

    mcmc = run(Gibbs(model, thinning=1), draws=1200, warmup=50)
    assert_moments(draws_of(mcmc, "k"), 2.0, math.sqrt(2))
    assert_moments(draws_of(mcmc, "n"), 4.0, 2.0)


def test_a_count_too_large_for_float32_densities_stays_native():
    kernel = Gibbs(lambda: pyro.sample("n", dist.Poisson(1e7)), backend="native")
    assert_moments(draws_of(run(kernel), "n"), 1e7, math.sqrt(1e7))


def test_a_start_far_beyond_the_prior():
    def model():
        n = pyro.sample("n", dist.Poisson(2.0))
        pyro.sample("seen", dist.Binomial(n, 0.5), obs=T(300.0))

    assert_moments(draws_of(run(Gibbs(model)), "n"), 301.0, 1.0)


def test_a_start_that_each_element_of_a_plate_constrains():
    nearest = torch.arange(60) % 3

    def model():
        with pyro.plate("rows", 60):
            z = pyro.sample("z", dist.Categorical(torch.ones(4)))
            pyro.sample("y", dist.Uniform(z - 1.0, z + 1.0), obs=nearest + 0.5)

    assert_mean(draws_of(run(Gibbs(model), draws=500), "z") - nearest, 0.5)


def copied():
    a = pyro.sample("a", dist.Bernoulli(0.5))
    pyro.sample("b", dist.Bernoulli(a))


def known_sum():
    total = pyro.sample("a", dist.Poisson(3.0)) + pyro.sample("b", dist.Poisson(5.0))
    pyro.sample("total", dist.Delta(total), obs=T(8.0))


@pytest.mark.parametrize("model", [copied, known_sum])
def test_sites_that_cannot_move_alone_warn(model):
    with pytest.warns(SamplingWarning, match="'a', 'b' are trapped"):
        run(Gibbs(model), draws=100)


@pytest.mark.filterwarnings("error")
def test_sites_that_are_certain_do_not_warn():
    def model():
        copied()
        pyro.factor("evidence", 30 * pyro.sample("c", dist.Bernoulli(0.5)))

    mcmc = run(Gibbs(pyro.condition(model, {"a": T(1.0)})), draws=100)
    assert draws_of(mcmc, "b").all() and draws_of(mcmc, "c").all()


def test_missing_counts_are_imputed():
    def model():
        with pyro.plate("rows", 2):
            pyro.sample("y", dist.Poisson(3.0), obs=T([1.0, math.nan]), obs_mask=T([True, False]))

    assert_moments(draws_of(run(Gibbs(model)), "y_unobserved")[..., 1], 3.0, math.sqrt(3))


def test_a_model_written_for_enumeration():
    moves, chances, seen = T([[0.8, 0.2], [0.3, 0.7]]), T([0.2, 0.9]), T([1.0, 0, 1, 1, 0, 1])

    @config_enumerate
    def model():
        z = 0
        for t in pyro.markov(range(6)):
            z = pyro.sample(f"z{t}", dist.Categorical(Vindex(moves)[z, :]))
            pyro.sample(f"y{t}", dist.Bernoulli(chances[z]), obs=seen[t])

    def log_weight(z):
        z = z.long()
        steps = moves[torch.cat([T([0]), z[:-1]]), z].log()
        return (steps + dist.Bernoulli(chances[z]).log_prob(seen)).sum()

    kernel = Langevin(model, backend="native")
    assert_joint(run(kernel, draws=8000), log_weight, [range(2)] * 6)


def test_a_site_that_comes_and_goes_is_named():
    def model():
        mean = (
            pyro.sample("x", dist.Normal(0.0, 1.0))
            if pyro.sample("b", dist.Bernoulli(0.5))
            else 0.0
        )
        pyro.sample("y", dist.Normal(mean, 1.0), obs=T(0.0))

    with pytest.raises(ModelError, match="'x' appears in only some runs"):
        run(Gibbs(model), draws=100, warmup=20)


def test_a_slice_at_a_latent():
    y = T([0.1, -0.3, 1.2, 0.8, 1.1])

    def log_weight(at):
        return -(y[:at].square().sum() + (y[at:] - 1).square().sum()) / 2

    def model():
        at = pyro.sample("at", dist.Categorical(torch.ones(4)))
        pyro.sample("before", dist.Normal(0.0, 1.0).expand([int(at)]).to_event(1), obs=y[:at])
        pyro.sample("after", dist.Normal(1.0, 1.0).expand([5 - int(at)]).to_event(1), obs=y[at:])

    mcmc = run(Gibbs(model, thinning=1), draws=600, warmup=10)
    assert_joint(mcmc, lambda at: log_weight(int(at)), [range(4)])


class Flip(proposals.Proposal):
    symmetric = True

    def sample(self, current):
        return {"z": 1 - current["z"]}


@pytest.mark.parametrize(
    "proposal",
    [
        proposals.RandomWalk(),
        proposals.Prior(),
        {"x": dist.Normal(0.0, 3.0), "z": dist.Bernoulli(0.4)},
        proposals.Blocks({"z": proposals.Enumerate()}),
        proposals.Blocks({"z": proposals.IntegerWalk(scale=1.0, window=2)}),
        proposals.Blocks({"z": Flip(), "x": proposals.RandomWalk(1.0)}),
    ],
)
def test_proposals(proposal):
    assert_switched_mean(
        run(MetropolisHastings(switched_mean, proposal=proposal, backend="native"))
    )


def test_sir_from_the_prior():
    assert_switched_mean(run(SIR(switched_mean, proposal=proposals.Prior(), local_moves=1)))


@pytest.mark.parametrize(
    ("proposal", "message"),
    [
        (proposals.IntegerWalk(), "only discrete sites, and not 'x'"),
        (proposals.Blocks({"z": proposals.RandomWalk()}), "cannot move the discrete 'z'"),
        ({"x": dist.Normal(0.0, 3.0), "z": dist.Normal(0.0, 1.0)}, "'z' is continuous"),
    ],
)
def test_a_proposal_of_the_wrong_kind(proposal, message):
    with pytest.raises(ValueError, match=message):
        run(MetropolisHastings(switched_mean, proposal=proposal))


def test_an_inexact_kernel_refuses():
    with pytest.raises(ModelError, match="'z' is discrete.*Gibbs"):
        run(PlainLangevin(switched_mean))


def test_a_start_outside_the_support_is_named():
    with pytest.raises(ModelError, match="'z'"):
        run(Gibbs(category), initial_params={"z": T(1.5)})
    with pytest.raises(ModelError, match="'z'"):
        run(Gibbs(category, init_strategy=init_to_value(values={"z": T(7)})))


def test_the_entropy_of_discrete_draws():
    draws = np.array([[0, 5, 1], [1, 5, 2], [0, 5, 3], [1, 5, 4]], float)
    assert windows._entropy(draws) == pytest.approx(math.log(2 * 1 * 4))
