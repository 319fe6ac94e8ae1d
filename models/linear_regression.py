"""Linear regression with unknown noise and the conjugate normal-inverse-gamma prior."""

import numpy as np
import pyro
import pyro.distributions as dist
from scipy import stats
from torch import Tensor

from models.common import Answer, Moments, tensors

PRIOR_SHAPE, PRIOR_RATE, PRIOR_SCALE = 2.0, 1.0, 10.0


def model(x: Tensor, y: Tensor) -> None:
    variance = pyro.sample("variance", dist.InverseGamma(PRIOR_SHAPE, PRIOR_RATE))
    sigma = variance.sqrt()
    with pyro.plate("predictor", x.shape[1]):
        beta = pyro.sample("beta", dist.Normal(0.0, PRIOR_SCALE * sigma))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def simulate(rows: int = 100, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """An intercept and two correlated predictors, so the coefficients are correlated too."""
    rng = np.random.default_rng(seed)
    first = rng.normal(size=rows)
    x = np.column_stack([np.ones(rows), first, first + 0.5 * rng.normal(size=rows)])
    return x, rng.normal(x @ [1.0, 2.0, -0.5], 0.7)


def data() -> tuple[Tensor, ...]:
    return tensors(*simulate())


def answer() -> Answer:
    """Closed form: the variance is inverse gamma, and beta is normal given the variance."""
    x, y = simulate()
    covariance = np.linalg.inv(x.T @ x + np.eye(x.shape[1]) / PRIOR_SCALE**2)
    beta = covariance @ x.T @ y
    variance = stats.invgamma(PRIOR_SHAPE + len(y) / 2, scale=PRIOR_RATE + y @ (y - x @ beta) / 2)
    return {
        "variance": Moments(variance.mean(), variance.std()),
        "beta": Moments(beta, np.sqrt(variance.mean() * covariance.diagonal())),
    }
