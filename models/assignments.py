"""A mixture of two Gaussians, with each point's component as a latent."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import stats
from torch import Tensor

from models.common import Answer, grid, integrate, tensors


def model(y: Tensor) -> None:
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
    # A positive gap orders the components, so that their labels cannot switch.
    lower = pyro.sample("lower", dist.Normal(0.0, 5.0))
    gap = pyro.sample("gap", dist.HalfNormal(5.0))
    locations = torch.stack([lower, lower + gap])
    with pyro.plate("point", len(y)):
        component = pyro.sample("component", dist.Categorical(weights))
        pyro.sample("y", dist.Normal(locations[component], 1.0), obs=y)


def simulate(points: int = 1000, seed: int = 0) -> tuple[np.ndarray]:
    rng = np.random.default_rng(seed)
    return (rng.normal(np.where(rng.random(points) < 0.6, 1.5, -1.5)),)


def data() -> tuple[Tensor, ...]:
    return tensors(*simulate())


def answer() -> Answer:
    """Quadrature over a weight and the locations; given those, the components are independent."""
    (y,) = simulate()
    weight, lower, gap = grid((0.48, 0.72), (-2.0, -1.1), (2.5, 3.5), points=18)
    first = (1 - weight[:, None]) * np.exp(-((y - lower[:, None]) ** 2) / 2)
    second = weight[:, None] * np.exp(-((y - (lower + gap)[:, None]) ** 2) / 2)
    log_density = (
        stats.norm.logpdf(lower, scale=5.0)
        + stats.halfnorm.logpdf(gap, scale=5.0)
        + np.log(first + second).sum(1)
    )
    chance = second / (first + second)
    return {
        "weights": integrate(log_density, np.stack([1 - weight, weight], 1)),
        "lower": integrate(log_density, lower),
        "gap": integrate(log_density, gap),
        "component": integrate(log_density, chance, chance * (1 - chance)),
    }
