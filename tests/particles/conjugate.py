"""Models whose evidence is known, and checks by a result's own standard errors."""

import math

import pyro
import pyro.distributions as dist
import torch

from tests.checks import MAX_STANDARD_ERRORS, Biased
from tests.running import Y

TOSSES = torch.arange(100.0) % 2
NORMAL_MEAN_EVIDENCE = float(dist.MultivariateNormal(torch.zeros(3), torch.eye(3) + 1).log_prob(Y))
MEAN_AND_RATE_EVIDENCE = NORMAL_MEAN_EVIDENCE + math.log(1 / 4)


def coin(heads, tails):
    chance = pyro.sample("chance", dist.Beta(heads, tails))
    with pyro.plate("tosses", len(TOSSES)):
        pyro.sample("toss", dist.Bernoulli(chance), obs=TOSSES)


def regression(size):
    """The model, its log evidence and its posterior mean."""
    x = torch.randn(100, size, dtype=torch.float64) + 0.5 * torch.randn(100, 1)
    y = x @ torch.randn_like(x[0]) + torch.randn(100)

    def model():
        slopes = pyro.sample("slopes", dist.Normal(x.new_zeros(size), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(x @ slopes, 1.0).to_event(1), obs=y)

    marginal = dist.MultivariateNormal(torch.zeros_like(y), x @ x.T + torch.eye(100))
    mean = torch.linalg.solve(x.T @ x + torch.eye(size), x.T @ y)
    return model, float(marginal.log_prob(y)), mean


def two_modes(size, family=dist.Normal, centre=5.0, prior_scale=10.0):
    """The evidence is 1. A narrow mode at -centre has 0.3 of it, so by default the mean is 2."""
    prior = family(torch.zeros(size), prior_scale).to_event(1)
    x = pyro.sample("x", prior)
    narrow = family(-centre, 0.5).log_prob(x).sum() + math.log(0.3)
    wide = family(centre, 1.0).log_prob(x).sum() + math.log(0.7)
    pyro.factor("modes", torch.logaddexp(narrow, wide) - prior.log_prob(x))


def thinned_count():
    """The evidence is Poisson(1) at 6, and n - 6 is Poisson(9)."""
    n = pyro.sample("n", dist.Poisson(10.0))
    pyro.sample("seen", dist.Binomial(n, 0.1), obs=torch.tensor(6.0))


THINNED_COUNT_EVIDENCE = -1 - math.log(720)


def assert_evidence(result, expected, most_error=0.05):
    assert result.log_evidence_se < most_error, "the error is too large to judge by"
    _assert_near(result.log_evidence, expected, result.log_evidence_se)


def assert_expectation(result, of, expected, most_error=0.1):
    mean, error = result.expectation(of)
    assert (error < most_error).all(), "the error is too large to judge by"
    _assert_near(mean, expected, error)


def _assert_near(found, expected, error):
    if not torch.as_tensor(abs(found - expected) <= MAX_STANDARD_ERRORS * error).all():
        raise Biased(f"{found} ± {error} is not {expected}")
