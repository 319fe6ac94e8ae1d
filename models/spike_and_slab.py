"""Linear regression in which an indicator says whether each predictor counts at all."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
from scipy import stats
from torch import Tensor

from models.common import Answer, grid, integrate, tensors

INCLUSION = 0.3
EFFECTS = np.array([1.0, -0.6, 0.3, 0.2, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0])


def model(x: Tensor, y: Tensor) -> None:
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    with pyro.plate("predictor", x.shape[1]):
        included = pyro.sample("included", dist.Bernoulli(INCLUSION))
        slab = pyro.sample("slab", dist.Normal(0.0, 1.0))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal(x @ (included * slab), sigma), obs=y)


def simulate(rows: int = 100, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, len(EFFECTS)))
    return x, rng.normal(x @ EFFECTS, 1.0)


def data() -> tuple[Tensor, ...]:
    return tensors(*simulate())


def answer() -> Answer:
    """A sum over the indicators and quadrature over sigma; given those, the slab is normal."""
    x, y = simulate()
    subsets = np.array(list(itertools.product([0.0, 1.0], repeat=x.shape[1])))
    (sigmas,) = grid((0.6, 1.8), points=20)
    included, sigma = subsets.repeat(len(sigmas), 0), np.tile(sigmas, len(subsets))
    scaled = included / sigma[:, None]
    precision = np.eye(x.shape[1]) + scaled[:, :, None] * (x.T @ x) * scaled[:, None]
    pull, covariance = scaled * (y @ x) / sigma[:, None], np.linalg.inv(precision)
    mean = np.einsum("nij,nj->ni", covariance, pull)
    log_density = (
        stats.bernoulli.logpmf(included, INCLUSION).sum(1)
        + stats.halfnorm.logpdf(sigma, scale=2.0)
        - len(y) * np.log(sigma)
        + ((pull * mean).sum(1) - y @ y / sigma**2 - np.linalg.slogdet(precision)[1]) / 2
    )
    return {
        "sigma": integrate(log_density, sigma),
        "included": integrate(log_density, included),
        "slab": integrate(log_density, mean, np.einsum("nii->ni", covariance)),
    }
