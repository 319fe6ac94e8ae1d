"""Neither a NaN in the gradient nor float32's rounding changes what is sampled."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats

from pyro_samplers import Langevin, MetropolisHastings
from pyro_samplers.kernels.sampler import build_sampler
from tests.checks import assert_mean, assert_moments, assert_probability
from tests.running import draws_of, each_backend, each_driver, run

Y = torch.tensor([0.3, -0.2, 0.4])
DRAWS = {"native": 4000, "torch": 300}


def root_if_positive(centre=0.0):
    x = pyro.sample("x", dist.Normal(centre, 1.0)) - centre
    with pyro.plate("rows", 3):
        pyro.sample("y", dist.Normal(torch.where(x > 0, x.sqrt(), 0.0), 1.0), obs=Y)


def negative_share():
    def density(x):
        return stats.norm.pdf(x) * stats.norm.pdf(Y.numpy(), math.sqrt(max(x, 0))).prod()

    below, above = (integrate.quad(density, *ends)[0] for ends in [(-9, 0), (0, 9)])
    return below / (below + above)


@each_backend
def test_a_branch_with_no_gradient_keeps_its_mass(backend):
    mcmc = run(Langevin(root_if_positive, backend=backend), draws=DRAWS[backend], warmup=100)
    assert_probability(draws_of(mcmc, "x") < 0, negative_share())


@each_driver
def test_such_a_branch_far_from_the_start_is_sampled_at_full_speed(driver):
    mcmc = run(Langevin(root_if_positive), -30.0, driver=driver)
    assert_probability(draws_of(mcmc, "x") < -30, negative_share())
    assert mcmc.diagnostics()["sample stats"]["chain 0"]["n_steps"].mean() < 20


LAGS = torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 1, 0], [0, 2, 1]] * 5, dtype=torch.float64)
KEPT = LAGS.any(1)
HOLES = torch.where(KEPT[:, None], LAGS, math.nan)
DIFFERENCES = torch.arange(6.0).double()[:, None] - torch.arange(6.0)

#: Functions of three positive numbers, each with a twin whose gradient autograd gets right.
TWINS = {
    "zero to a power": (
        lambda x: x[0] * (LAGS @ x[1] ** torch.arange(3)) ** (x[2] / 10),
        lambda x: x[0] * (LAGS[KEPT] @ x[1] ** torch.arange(3)) ** (x[2] / 10),
    ),
    "masked rows": (
        lambda x: dist.Normal(HOLES @ x, x[0]).mask(KEPT).log_prob(LAGS[:, 0]),
        lambda x: dist.Normal(LAGS[KEPT] @ x, x[0]).log_prob(LAGS[KEPT, 0]),
    ),
    "masked logits": (
        lambda x: dist.Bernoulli(logits=x[0] * HOLES[:, 0]).mask(KEPT).log_prob(KEPT.double()),
        lambda x: torch.nn.functional.logsigmoid(x[0] * LAGS[KEPT, 0]),
    ),
    "untaken logarithm": (
        lambda x: torch.where(KEPT, (x[0] * LAGS.sum(1)).log() / (x[1] * LAGS.sum(1)), 0.0),
        lambda x: (x[0] * LAGS[KEPT].sum(1)).log() / (x[1] * LAGS[KEPT].sum(1)),
    ),
    "running total after minus infinity": (
        lambda x: (x + torch.tensor([-math.inf, 0.0, 0.0])).logcumsumexp(0).exp(),
        lambda x: x[1:].logcumsumexp(0).exp(),
    ),
    "distance to itself": (
        lambda x: (-((DIFFERENCES / x[0]) ** 2).sqrt()).exp(),
        lambda x: (-DIFFERENCES.abs() / x[0]).exp(),
    ),
}


@each_backend
@pytest.mark.parametrize("name", TWINS)
def test_a_nan_that_cannot_matter_leaves_the_gradient_whole(name, backend):
    def gradient(function):
        def model():
            x = pyro.sample("x", dist.LogNormal(torch.zeros(3).double(), 1.0).to_event(1))
            pyro.factor("f", function(x).sum())

        plan = build_sampler(Langevin(model, backend=backend), (), {}).plan
        return plan.density(torch.tensor([0.3, -0.4, 0.5], dtype=torch.float64)).gradient

    torch.testing.assert_close(*map(gradient, TWINS[name]))


@each_backend
def test_float64_data_finer_than_a_float32_prior(backend):
    times = 1.7e9 + 30 * torch.randn(100, dtype=torch.float64)

    def model():
        t = pyro.sample("t", dist.Normal(1.7e9, 1e4))
        with pyro.plate("rows", 100):
            pyro.sample("y", dist.Normal(t, 30.0), obs=times)

    mcmc = run(Langevin(model, backend=backend), draws=DRAWS[backend], warmup=150)
    assert mcmc.kernel.backend == backend
    positions = mcmc._chains.states[0].history.positions(mcmc.num_samples)
    assert_moments(positions.T, times.mean(), 3.0)


@each_backend
def test_a_count_too_large_for_float32s_lgamma(backend):
    def model():
        pyro.sample("n", dist.Poisson(1e7))

    mcmc = run(MetropolisHastings(model, backend=backend), draws=DRAWS[backend], warmup=100)
    assert mcmc.kernel.backend == backend
    assert_moments(draws_of(mcmc, "n"), 1e7, 1e7**0.5)


@each_backend
def test_mass_beyond_the_range_of_float32_is_kept(backend):
    kernel = MetropolisHastings(
        lambda: pyro.sample("x", dist.LogNormal(0.0, 80.0)), backend=backend
    )
    mcmc = run(kernel, draws=DRAWS[backend], warmup=100)
    assert_moments(mcmc._chains.states[0].history.positions(mcmc.num_samples).T, 0.0, 80.0)


def test_a_wide_float32_interval_stays_native():
    def model():
        x = pyro.sample("x", dist.Uniform(-1e7, 1e7))
        pyro.sample("y", dist.Normal(x, 0.1), obs=torch.tensor(2.0))

    mcmc = run(Langevin(model))
    assert mcmc.kernel.backend == "native"
    assert_mean(draws_of(mcmc, "x"), 2.0)
