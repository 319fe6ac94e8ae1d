"""A discrete site that sets a continuous one's scale or location is sampled right, or warned of."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import norm

from pyro_samplers import SIR, Gibbs, Langevin, MetropolisHastings, SamplingWarning
from pyro_samplers.kernels.sampler import build_sampler
from pyro_samplers.transitions.reparameterised import Reparameterised
from pyro_samplers.transitions.state import parts_of
from pyro_samplers.transitions.sweep import Sweep
from tests.checks import assert_moments
from tests.running import draws_of, each_driver, run

pytestmark = pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")
HALF = torch.tensor(0.5)


def spike_and_slab(y):
    pyro.sample("bystander", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(0.5))
        b = pyro.sample("b", dist.Normal(0.0, torch.where(z > 0, 1.0, 1e-6)))
        pyro.sample("y", dist.Normal(b, 1.0), obs=y)


def assert_spike_and_slab(mcmc, y):
    z, b = (draws_of(mcmc, name).reshape(1, -1, len(y)) for name in "zb")
    for row, seen in enumerate(y.tolist()):
        p = 1 / (1 + norm.pdf(seen) / norm.pdf(seen, scale=math.sqrt(2)))
        assert_chance(z[..., row], p)
        variance = p * (0.5 + seen**2 / 4) - (p * seen / 2) ** 2
        assert_moments(b[..., row], p * seen / 2, math.sqrt(variance))


def assert_chance(z, p):
    assert_moments(z, p, math.sqrt(p * (1 - p)))


@pytest.mark.parametrize("kernel_class", [Langevin, MetropolisHastings, SIR, Gibbs])
@pytest.mark.parametrize("y", [[0.5], [0.5, -2.0, 3.0, 0.0]], ids=["one", "plate"])
def test_spike_and_slab(kernel_class, y):
    y = torch.tensor(y)
    assert_spike_and_slab(run(kernel_class(spike_and_slab), y, draws=2000), y)


def test_a_python_branch_in_pyros_driver():
    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5))
        b = pyro.sample("b", dist.Normal(0.0, 1.0 if z else 1e-6))
        pyro.sample("y", dist.Normal(b, 1.0), obs=HALF)

    mcmc = run(Langevin(model, thinning=2), draws=300, warmup=20, driver=pyro.infer.MCMC)
    assert_chance(draws_of(mcmc, "z"), 0.4295)


def shifted(z):
    pyro.sample("b", dist.Normal(5 * z, 0.01))


def inherited(z):
    scale = pyro.sample("scale", dist.HalfNormal(z + 1e-6))
    pyro.sample("b", dist.Normal(0.0, scale).expand([5]).to_event(1))


def many_at_once(z):
    pyro.sample("b", dist.Normal(0.0, 1 + 3 * z).expand([50]).to_event(1))


def correlated(z):
    covariance = torch.tensor([[1.0, 0.9], [0.9, 1.0]]) * (z + 1e-8)
    pyro.sample("b", dist.MultivariateNormal(torch.zeros(2), covariance))


def learned_spike(z):
    pyro.sample("b", dist.Laplace(0.0, z + pyro.sample("spike", dist.LogNormal(-12.0, 0.3))))


@pytest.mark.parametrize("rest", [shifted, inherited, many_at_once, correlated, learned_spike])
def test_without_data_a_switch_follows_its_prior(rest):
    def model():
        rest(pyro.sample("z", dist.Bernoulli(0.3)))

    assert_chance(draws_of(run(Langevin(model), draws=2000), "z"), 0.3)


def test_a_plate_takes_a_few_evaluations_and_other_models_none():
    sampler = build_sampler(Langevin(spike_and_slab), (torch.zeros(300),), {})
    sweeps = list(parts_of(sampler.transition, Sweep))
    assert [(sweep.groups.number, sweep.singles) for sweep in sweeps] == [(1, 0)] * 3

    def unrelated():
        z = pyro.sample("z", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(z * pyro.sample("b", dist.Normal(0.0, 1.0)), 1.0), obs=HALF)

    assert not list(
        parts_of(build_sampler(Langevin(unrelated), (), {}).transition, Reparameterised)
    )


def narrow_noise(rows):
    with pyro.plate("rows", rows):
        z = pyro.sample("z", dist.Bernoulli(0.5))
        b = pyro.sample("b", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(b, z + 1e-6), obs=HALF)


def unknown_sign(prior_mean):
    z = pyro.sample("z", dist.Bernoulli(0.5))
    b = pyro.sample("b", dist.Normal(prior_mean, 1.0))
    pyro.sample("y", dist.Normal(b * (2 * z - 1), 0.1), obs=torch.tensor(2.5))


@each_driver
@pytest.mark.parametrize(
    "model, given", [(narrow_noise, 1), (narrow_noise, 30), (unknown_sign, 0.0)]
)
def test_a_site_that_is_still_trapped_is_warned_of(driver, model, given):
    with pytest.warns(SamplingWarning, match="The draws of 'z' are trapped"):
        run(Langevin(model), given, draws=200, driver=driver)


def test_values_whose_supports_do_not_meet_are_warned_of():
    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5))
        centre = pyro.sample("b", dist.Normal(0.0, 3.0)) + 4 * z - 2
        pyro.sample("y", dist.Uniform(centre - 1, centre + 1), obs=HALF)

    with pytest.warns(SamplingWarning, match="The draws of 'z' are trapped"):
        run(MetropolisHastings(model), draws=200)


def test_a_site_that_is_certain_is_not_warned_of():
    assert draws_of(run(Langevin(unknown_sign), 3.0, draws=200), "z").all()
    assert draws_of(run(Langevin(spike_and_slab), torch.tensor([9.0]), draws=200), "z").all()
