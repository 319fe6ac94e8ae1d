"""The size of a closed population, from animals caught, marked and caught again."""

import numpy as np
import pyro
import pyro.distributions as dist
from scipy import stats
from scipy.special import betaln, gammaln
from torch import Tensor

from models.common import Answer, integrate, tensors

CAUGHT = np.array([30, 28, 33, 26])  # on each occasion
NEW = np.array([30, 22, 21, 13])  # of those, how many had no mark


def model(caught: Tensor, new: Tensor) -> None:
    size = pyro.sample("size", dist.NegativeBinomial(2.0, 0.99))
    chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
    marked = new.cumsum(0) - new
    with pyro.plate("occasion", len(new)):
        pyro.sample("new", dist.Binomial(size - marked, chance), obs=new)
        pyro.sample("again", dist.Binomial(marked, chance), obs=caught - new)


def data() -> tuple[Tensor, ...]:
    return tensors(CAUGHT, NEW)


def answer() -> Answer:
    """A sum over the size; given that, the chance of capture is beta."""
    size = np.arange(NEW.sum(), 2000)
    a, b = 1 + CAUGHT.sum(), 1 + len(CAUGHT) * size - CAUGHT.sum()
    orders = gammaln(size + 1) - gammaln(size - NEW.sum() + 1)
    log_density = stats.nbinom.logpmf(size, 2, 0.01) + orders + betaln(a, b)
    chance = stats.beta(a, b)
    return {
        "size": integrate(log_density, size),
        "chance": integrate(log_density, chance.mean(), chance.var()),
    }
