"""Yearly counts whose rate changes once, in an unknown year."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.special import gammaln
from torch import Tensor

from models.common import Answer, integrate, tensors


def model(counts: Tensor) -> None:
    years = torch.arange(len(counts))
    change = pyro.sample("change", dist.Categorical(torch.ones(len(counts))))
    early = pyro.sample("early", dist.Exponential(1.0))
    late = pyro.sample("late", dist.Exponential(1.0))
    with pyro.plate("year", len(counts)):
        pyro.sample("counts", dist.Poisson(torch.where(years < change, early, late)), obs=counts)


def simulate(years: int = 112, seed: int = 0) -> tuple[np.ndarray]:
    rng = np.random.default_rng(seed)
    return (rng.poisson(np.where(np.arange(years) < 40, 3.0, 1.0)),)


def data() -> tuple[Tensor, ...]:
    return tensors(*simulate())


def answer() -> Answer:
    """A sum over the year of the change; given that, each rate is gamma."""
    (counts,) = simulate()
    change, before = np.arange(len(counts)), np.cumsum(counts) - counts
    shape = 1.0 + np.stack([before, counts.sum() - before])
    rate = 1.0 + np.stack([change, len(counts) - change])
    log_density = (gammaln(shape) - shape * np.log(rate)).sum(0)
    mean, variance = shape / rate, shape / rate**2
    return {
        "change": integrate(log_density, change),
        "early": integrate(log_density, mean[0], variance[0]),
        "late": integrate(log_density, mean[1], variance[1]),
    }
