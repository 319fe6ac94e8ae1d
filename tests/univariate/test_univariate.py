"""Adaptive rejection and inverse-CDF sampling, against SciPy's distributions."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from pyro_samplers import SIR, InverseCDF, NotLogConcave, adaptive_rejection_sample
from pyro_samplers.univariate import adaptive_rejection
from tests.checks import Biased, assert_mean, assert_moments, assert_posterior
from tests.running import run, standard_normal

LOG_CONCAVE = {
    "normal": (lambda x: -x * x / 2, {}, stats.norm()),
    "raised": (lambda x: 1000 - x * x / 2, {}, stats.norm()),
    "lowered": (lambda x: -1000 - x * x / 2, {}, stats.norm()),
    "far right": (lambda x: -((x - 1000) ** 2) / 2, {}, stats.norm(1000)),
    "far left": (lambda x: -((x + 1000) ** 2) / 2, {}, stats.norm(-1000)),
    "narrow": (lambda x: -(((x - 5) / 1e-6) ** 2) / 2, {}, stats.norm(5, 1e-6)),
    "float32": (lambda x: -((torch.tensor(x) - 100) ** 2) / 2, {}, stats.norm(100)),
    "cut exponential": (lambda x: -x, {"low": 0, "high": 1}, stats.truncexpon(1)),
    "gamma": (lambda x: 2 * math.log(x) - x, {"low": 0}, stats.gamma(3)),
    "overflowing": (lambda x: -x - math.exp(-x), {}, stats.gumbel_r()),
    "hidden walls": (lambda x: 0.0 if 3 < x < 4 else -math.inf, {}, stats.uniform(3, 1)),
}


def assert_follows(draws, reference):
    if (p := stats.kstest(draws, reference.cdf).pvalue) < 1e-5:
        raise Biased(f"The Kolmogorov-Smirnov test gives p = {p}")


@pytest.mark.parametrize("name", LOG_CONCAVE)
def test_adaptive_rejection(name):
    log_density, bounds, reference = LOG_CONCAVE[name]
    points = []
    draws = adaptive_rejection_sample(
        lambda x: points.append(x) or log_density(x), 50_000, **bounds
    )
    assert_follows(draws, reference)
    assert_moments(draws[None], reference.mean(), reference.std())
    assert len(points) < 1000


def single_draws(count):
    """As in a Gibbs step, where the envelope is at its loosest."""
    draws = [torch.zeros(1)]
    for _ in range(count):
        draws.append(adaptive_rejection_sample(lambda x: -x * x / 2, start=float(draws[-1])))
    return torch.cat(draws[1:])


def test_single_draws(monkeypatch):
    assert_moments(single_draws(1000)[None], 0.0, 1.0)
    monkeypatch.setattr(
        adaptive_rejection, "_accepted", lambda _, bound, n: bound.draw(*np.random.rand(2, n))[0]
    )
    with pytest.raises(Biased):
        assert_moments(single_draws(1000)[None], 0.0, 1.0)


def test_torch_seeds_it():
    torch.manual_seed(1)
    first = single_draws(3)
    torch.manual_seed(1)
    assert torch.equal(single_draws(3), first)


@pytest.mark.parametrize("apart", [3, 20, 1000])
def test_two_modes_are_refused(apart):
    with pytest.raises(NotLogConcave):
        adaptive_rejection_sample(lambda x: np.logaddexp(-x * x / 2, -((x - apart) ** 2) / 2), 1000)


@pytest.mark.parametrize(
    "log_density, options, message",
    [
        (lambda x: -math.log1p(x * x), {"num_samples": 100}, "not log-concave"),
        (lambda x: x, {}, "no finite mass"),
        (lambda x: math.nan, {}, "is nan"),
        (lambda x: -math.inf, {}, "zero wherever"),
        (abs, {"low": 1, "high": 0}, "low must be less than high"),
        (abs, {"low": 0, "start": -1}, "start=-1 is not between"),
    ],
)
def test_bad_log_densities(log_density, options, message):
    with pytest.raises(ValueError, match=message):
        adaptive_rejection_sample(log_density, **options)


INVERTED = {
    "of floats": ({"density": lambda x: 7 * math.exp(-x * x / 2)}, stats.norm()),
    "of arrays": ({"log_density": stats.norm(1e5, 0.01).logpdf}, stats.norm(1e5, 0.01)),
    "of tensors": ({"density": lambda x: x * x * torch.exp(-x), "low": 0}, stats.gamma(3)),
    "heavy tails": ({"density": lambda x: 1 / (1 + x * x)}, stats.cauchy()),
    "poles": ({"density": lambda x: (x - x * x) ** -0.5, "low": 0, "high": 1}, stats.arcsine()),
    "hidden walls": ({"density": lambda x: float(1 < x < 2.3)}, stats.uniform(1, 1.3)),
    "torch quantile": ({"quantile": torch.logit}, stats.logistic()),
    "SciPy quantile": ({"quantile": stats.gamma(3).ppf}, stats.gamma(3)),
    "float quantile": ({"quantile": lambda u: -math.log(1 - u)}, stats.expon()),
}


@pytest.mark.parametrize("name", INVERTED)
def test_inverse_cdf(name):
    options, reference = INVERTED[name]
    fn, levels = InverseCDF(**options), np.linspace(0.001, 0.999, 999)
    points = fn.icdf(levels)
    np.testing.assert_allclose(reference.cdf(points), levels, atol=1e-6, rtol=0)
    np.testing.assert_allclose(fn.cdf(points), levels, atol=1e-6, rtol=0)
    np.testing.assert_allclose(fn.log_prob(points), reference.logpdf(points), atol=0.02)
    draws = fn.expand([2]).sample((5000,))
    assert draws.shape == (5000, 2) and fn.support.check(draws).all()
    assert_follows(draws.flatten(), reference)


def test_two_modes_far_apart():
    fn = InverseCDF(density=lambda x: np.exp(-((x + 50) ** 2)) + 3 * np.exp(-((x - 50) ** 2)))
    assert float(fn.cdf(0.0)) == pytest.approx(0.25, abs=1e-6)


def test_as_a_proposal():
    kernel = SIR(standard_normal, proposal=InverseCDF(density=lambda x: 1 / (4 + (x - 1) ** 2)))
    assert_posterior(run(kernel), {"x": (0.0, 1.0)})
    assert kernel.backend == "native"


def test_a_discrete_quantile_has_draws_and_no_density():
    fn = InverseCDF(lambda u: (4 * u).floor())
    assert_mean(fn.sample((1, 4000)), 1.5)
    with pytest.raises(ValueError, match="no density"):
        fn.log_prob(1.0)


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "Give one function"),
        ({"quantile": lambda u: -u}, "never decrease"),
        ({"quantile": torch.logit, "low": 0}, "go with a density"),
        ({"density": lambda x: -x * x}, "negative"),
        ({"density": lambda x: 0 * x}, "zero wherever"),
        ({"density": lambda x: 1 / x, "low": 1}, "finite mass"),
    ],
)
def test_bad_inverse_cdfs(options, message):
    with pytest.raises(ValueError, match=message):
        InverseCDF(**options)
