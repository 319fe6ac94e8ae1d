"""A Gaussian bent along a parabola, which no linear preconditioner can straighten."""

import math

import pyro
import pyro.distributions as dist
from torch import Tensor

from models.common import Answer, Moments

CURVATURE, THICKNESS = 0.5, 0.5


def model() -> None:
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(CURVATURE * x**2, THICKNESS))


def data() -> tuple[Tensor, ...]:
    return ()


def answer() -> Answer:
    """Closed form: x squared has mean 1 and variance 2."""
    return {
        "x": Moments(0.0, 1.0),
        "y": Moments(CURVATURE, math.sqrt(2 * CURVATURE**2 + THICKNESS**2)),
    }
