"""A first-order autoregressive series, conditioned on its first value."""

import numpy as np
import pyro
import pyro.distributions as dist
from scipy import stats
from torch import Tensor

from models.common import Answer, grid, integrate, tensors


def model(y: Tensor) -> None:
    phi = pyro.sample("phi", dist.Uniform(-1.0, 1.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    with pyro.plate("time", len(y) - 1):
        pyro.sample("y", dist.Normal(phi * y[:-1], sigma), obs=y[1:])


def simulate(steps: int = 100, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    y = np.zeros(steps)
    for t in range(1, steps):
        y[t] = rng.normal(0.8 * y[t - 1], 0.5)
    return y


def data() -> tuple[Tensor, ...]:
    return tensors(simulate())


def answer() -> Answer:
    """Quadrature over both parameters."""
    y = simulate()
    phi, sigma = grid((-1.0, 1.0), (0.0, 1.5))
    log_likelihood = stats.norm.logpdf(y[1:], phi[:, None] * y[:-1], sigma[:, None]).sum(1)
    log_density = stats.halfnorm.logpdf(sigma) + log_likelihood
    return {"phi": integrate(log_density, phi), "sigma": integrate(log_density, sigma)}
