"""A funnel: one variable sets the scale of the others, so no one step size suits all of it.

After Neal (2003), "Slice sampling", Annals of Statistics 31(3). His has nine x and a standard
deviation of 3 for v; this one is milder, so that a sample can estimate the variance of x.
"""

import numpy as np
import pyro
import pyro.distributions as dist
from torch import Tensor

from models.common import Answer, Moments

DIMENSIONS, V_SCALE = 4, 1.0


def model() -> None:
    v = pyro.sample("v", dist.Normal(0.0, V_SCALE))
    with pyro.plate("dimension", DIMENSIONS):
        pyro.sample("x", dist.Normal(0.0, (v / 2).exp()))


def data() -> tuple[Tensor, ...]:
    return ()


def answer() -> Answer:
    """Closed form: the variance of x is the mean of the log-normal exp(v)."""
    return {
        "v": Moments(0.0, V_SCALE),
        "x": Moments(np.zeros(DIMENSIONS), np.full(DIMENSIONS, np.exp(V_SCALE**2 / 4))),
    }
