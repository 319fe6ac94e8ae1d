"""``GaussianHMM`` has the density of its series at any noise scale."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import Langevin
from pyro_samplers.target import isolated
from tests.checks import assert_mean
from tests.running import draws_of, run

STEPS = 40
LEVEL, TREND, GROWTH = [[1.0]], [[1.0, 0.0], [1.0, 1.0]], [[1.1]]
SLOW_TREND = [[1.0, 0.0], [1e6, 1.0]]  # its slope has units a million times smaller


def series():
    noise = torch.randn(2, STEPS, 1, generator=torch.Generator().manual_seed(0))
    return 3 + 0.3 * noise[0].cumsum(0) + 0.5 * noise[1]


def hmm(transition, drift, error, full=False):
    def noise(scale):
        if full:
            return dist.MultivariateNormal(0 * scale, scale_tril=scale.diag_embed())
        return dist.Normal(0.0, scale).to_event(1)

    start, observation = noise(5 / transition[:, 0]), torch.eye(len(transition), 1)
    return dist.GaussianHMM(start, transition, noise(drift), observation, noise(error))


def exact(transition, drift, error, data):
    """By the covariance form of the Kalman filter."""
    mean, covariance, total = 0 * drift, (5 / transition[:, 0]).square().diag(), 0.0
    for seen in data[:, 0]:
        mean = mean @ transition
        covariance = transition.T @ covariance @ transition + drift.square().diag()
        variance = covariance[0, 0] + error[0] ** 2
        total += dist.Normal(mean[0], variance.sqrt()).log_prob(seen)
        gain = covariance[0] / variance
        mean, covariance = mean + gain * (seen - mean[0]), covariance - gain.outer(covariance[0])
    return float(total)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    "transition, drift, error",
    [
        (LEVEL, [1], [0]),
        (LEVEL, [0], [1]),
        (GROWTH, [0], [1]),
        (TREND, [0, 0], [1]),
        (TREND, [0, 1], [0]),
        (SLOW_TREND, [1, 0], [1]),
    ],
)
def test_the_density_levels_off_as_scales_vanish(transition, drift, error, full):
    torch.set_default_dtype(torch.float64)
    transition, data = torch.tensor(transition), series()
    for tiny in 1e-3, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12, 1e-14, 1e-20:
        scales = [torch.where(torch.tensor(kept) == 1, 0.5, tiny) for kept in (drift, error)]
        with isolated():
            found = float(hmm(transition, *scales, full).log_prob(data))
        assert found == pytest.approx(exact(transition, *scales, data), abs=0.3), tiny


def test_batches_that_vary_in_time_have_pyros_density():
    def noise(*shape):
        return dist.Normal(torch.randn(shape), 1 + torch.rand(shape)).to_event(1)

    parts = noise(3, 2), torch.randn(5, 2, 2) / 2, noise(2), torch.randn(3, 5, 2, 4), noise(5, 4)
    data = torch.randn(6, 1, 5, 4)
    with isolated():
        found = dist.GaussianHMM(*parts).log_prob(data)
    torch.testing.assert_close(found, dist.GaussianHMM(*parts).log_prob(data), rtol=1e-4, atol=0)


def test_a_scale_whose_prior_reaches_far_down():
    data, level, drift = series(), torch.tensor(LEVEL), torch.tensor([1.0])

    def model():
        log_error = pyro.sample("log_error", dist.Uniform(-40.0, 1.0))
        pyro.sample("y", hmm(level, drift, log_error.exp()[None]), obs=data)

    grid = torch.arange(-39.75, 1, 0.5, dtype=torch.float64)
    given = level.double(), drift.double()
    weights = torch.tensor([exact(*given, x.exp()[None], data.double()) for x in grid]).softmax(0)
    draws = draws_of(run(Langevin(model, backend="native"), draws=1000), "log_error")
    assert_mean(draws, weights.double() @ grid)
    assert draws.min() < math.log(1e-15)
