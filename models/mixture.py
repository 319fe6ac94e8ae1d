"""A mixture of two Gaussians: a sampler must cross between the modes to weigh them rightly."""

import numpy as np
import pyro
import pyro.distributions as dist
from torch import Tensor

from models.common import Answer, integrate, tensors

WEIGHTS = np.array([0.3, 0.7])
LOCATIONS = np.array([-2.0, 2.0])
SCALES = np.array([0.7, 1.0])


def model(weights: Tensor, locations: Tensor, scales: Tensor) -> None:
    components = dist.Normal(locations, scales)
    pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components))


def data() -> tuple[Tensor, ...]:
    return tensors(WEIGHTS, LOCATIONS, SCALES)


def answer() -> Answer:
    """Closed form: a sum over the two components."""
    return {"x": integrate(np.log(WEIGHTS), LOCATIONS, SCALES**2)}
