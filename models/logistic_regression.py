"""Logistic regression on one predictor."""

import numpy as np
import pyro
import pyro.distributions as dist
from scipy import special, stats
from torch import Tensor

from models.common import Answer, grid, integrate, tensors


def model(x: Tensor, y: Tensor) -> None:
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.5))
    slope = pyro.sample("slope", dist.Normal(0.0, 2.5))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=intercept + slope * x), obs=y)


def simulate(rows: int = 100, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    return x, rng.binomial(1, special.expit(-0.5 + 1.5 * x))


def data() -> tuple[Tensor, ...]:
    return tensors(*simulate())


def answer() -> Answer:
    """Quadrature over both coefficients."""
    x, y = simulate()
    intercept, slope = grid((-4.0, 4.0), (-2.0, 6.0), points=100)
    logits = intercept[:, None] + slope[:, None] * x
    log_density = (
        stats.norm.logpdf(intercept, scale=2.5)
        + stats.norm.logpdf(slope, scale=2.5)
        + special.log_expit((2 * y - 1) * logits).sum(1)
    )
    return {"intercept": integrate(log_density, intercept), "slope": integrate(log_density, slope)}
