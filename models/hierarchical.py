"""Success rates of groups of unequal size, partially pooled through a beta distribution."""

import numpy as np
import pyro
import pyro.distributions as dist
from scipy import stats
from torch import Tensor

from models.common import Answer, grid, integrate, tensors


def model(trials: Tensor, successes: Tensor) -> None:
    mean = pyro.sample("mean", dist.Beta(2.0, 2.0))
    concentration = pyro.sample("concentration", dist.LogNormal(2.0, 1.0))
    with pyro.plate("group", len(trials)):
        rate = pyro.sample("rate", dist.Beta(mean * concentration, (1 - mean) * concentration))
        pyro.sample("successes", dist.Binomial(trials, rate), obs=successes)


def simulate(groups: int = 12, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    trials = rng.integers(10, 100, size=groups)
    return trials, rng.binomial(trials, rng.beta(3.0, 7.0, size=groups))


def data() -> tuple[Tensor, ...]:
    return tensors(*simulate())


def answer() -> Answer:
    """Quadrature over the mean and log concentration; given those, each rate is beta."""
    trials, successes = simulate()
    mean, log_concentration = grid((0.0, 1.0), (-3.0, 8.0), points=100)
    concentration = np.exp(log_concentration)
    a, b = (mean * concentration)[:, None], ((1 - mean) * concentration)[:, None]
    log_density = (
        stats.beta.logpdf(mean, 2.0, 2.0)
        + stats.norm.logpdf(log_concentration, 2.0, 1.0)
        + stats.betabinom.logpmf(successes, trials, a, b).sum(1)
    )
    rate = stats.beta(a + successes, b + trials - successes)
    return {
        "mean": integrate(log_density, mean),
        "concentration": integrate(log_density, concentration),
        "rate": integrate(log_density, rate.mean(), rate.var()),
    }
