"""The effect of coaching on test scores in eight schools, partially pooled.

The data are from Rubin (1981), "Estimation in parallel randomized experiments", Journal of
Educational Statistics 6(4), as given in Gelman et al., Bayesian Data Analysis, section 5.5.
"""

import numpy as np
import pyro
import pyro.distributions as dist
from scipy import stats
from torch import Tensor

from models.common import Answer, grid, integrate, tensors

EFFECTS = np.array([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
STANDARD_ERRORS = np.array([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def model(sigma: Tensor, y: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(y)):
        # Sampling standardised effects avoids a funnel between theta and tau.
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * z, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def data() -> tuple[Tensor, ...]:
    return tensors(STANDARD_ERRORS, EFFECTS)


def answer() -> Answer:
    """Quadrature over mu and log tau; given those, z is normal."""
    mu, log_tau = grid((-25.0, 30.0), (-12.0, 6.0))
    tau = np.exp(log_tau)
    residual, variance = EFFECTS - mu[:, None], STANDARD_ERRORS**2 + tau[:, None] ** 2
    log_density = (
        stats.norm.logpdf(mu, scale=5.0)
        + stats.halfcauchy.logpdf(tau, scale=5.0)
        + log_tau
        + stats.norm.logpdf(residual, scale=np.sqrt(variance)).sum(1)
    )
    z_mean, z_variance = tau[:, None] * residual / variance, STANDARD_ERRORS**2 / variance
    return {
        "mu": integrate(log_density, mu),
        "tau": integrate(log_density, tau),
        "z": integrate(log_density, z_mean, z_variance),
    }
