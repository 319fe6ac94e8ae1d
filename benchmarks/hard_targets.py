"""Posteriors that defeat most samplers. Each has a site ``v`` whose quantiles are known."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import optimize, stats

PROBABILITIES = (0.02, 0.1, 0.5, 0.9, 0.98)

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
WEIGHTS, LOCATIONS, WIDTHS = [0.25, 0.75], [-10.0, 10.0], [0.5, 2.0]


class HardTarget(NamedTuple):
    model: Callable[[], None]
    quantile: Callable[[float], float]  # of v, or of its first element


def funnel() -> None:
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    pyro.sample("x", dist.Normal(torch.zeros(9), (v / 2).exp()).to_event(1))


def centred_schools() -> None:
    mu, v = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("v", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(EFFECTS)):
        theta = pyro.sample("theta", dist.Normal(mu, v))
        pyro.sample("y", dist.Normal(theta, torch.tensor(ERRORS)), obs=torch.tensor(EFFECTS))


def schools_quantile(probability: float) -> float:
    """By quadrature over log v, with the rest integrated out in closed form."""
    v = np.exp(np.linspace(-12, 6, 4000))
    precisions = 1 / (ERRORS**2 + v[:, None] ** 2)
    total = precisions.sum(1) + 1 / 25
    squares = precisions @ EFFECTS**2 - (precisions @ EFFECTS) ** 2 / total
    log_likelihood = (np.log(precisions).sum(1) - np.log(total) - squares) / 2
    mass = np.exp(log_likelihood) * v / (1 + v**2 / 25)
    return float(np.interp(probability, (mass.cumsum() - mass / 2) / mass.sum(), v))


def cauchy() -> None:
    pyro.sample("v", dist.Cauchy(torch.zeros(4), 1.0).to_event(1))


def walled(scale: float, low: float, high: float) -> None:
    v = pyro.sample("v", dist.Normal(0.0, scale))
    pyro.sample("x", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    pyro.factor("walls", torch.where((low < v) & (v < high), 0.0, -math.inf))


def between_walls(scale: float, low: float, high: float) -> HardTarget:
    truncated = stats.truncnorm(low / scale, high / scale, scale=scale)
    return HardTarget(partial(walled, scale, low, high), truncated.ppf)


def two_modes(size: int) -> None:
    """The prior gives no hint of where they are."""
    v = pyro.sample("v", dist.ImproperUniform(dist.constraints.real, (), (size,)))
    modes = dist.Normal(torch.tensor(LOCATIONS)[:, None], torch.tensor(WIDTHS)[:, None])
    pyro.factor("modes", (modes.log_prob(v).sum(1) + torch.tensor(WEIGHTS).log()).logsumexp(0))


def two_modes_quantile(probability: float) -> float:
    def excess(v: float) -> float:
        return stats.norm.cdf(v, LOCATIONS, WIDTHS) @ WEIGHTS - probability

    return optimize.brentq(excess, -50, 50)


ONE_MODE = {
    "funnel": HardTarget(funnel, stats.norm(0, 3).ppf),
    "centred_schools": HardTarget(centred_schools, schools_quantile),
    "cauchy": HardTarget(cauchy, stats.cauchy.ppf),
    "wall": between_walls(1.0, 1.0, math.inf),
    "box": between_walls(1000.0, -1.0, 1.0),
}
SEVERAL_MODES = {
    f"two_modes_{size}d": HardTarget(partial(two_modes, size), two_modes_quantile)
    for size in (1, 5, 20)
}
