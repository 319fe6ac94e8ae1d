"""The posteriors of ``pyro_models.py`` in PyMC, with the same latent sites."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy import ndarray
from pymc.distributions import transforms
from pytensor.tensor import TensorVariable

from benchmarks.reference import database
from benchmarks.reference.database import GP_JITTER

POSITIVE_ORDERED = transforms.Ordered(positive=True)


def eight_schools(sigma: ndarray, y: ndarray) -> None:
    mu = pm.Normal("mu", 0.0, 5.0)
    tau = pm.HalfCauchy("tau", 5.0)
    theta_trans = pm.Normal("theta_trans", 0.0, 1.0, shape=len(y))
    pm.Normal("y", mu + tau * theta_trans, sigma, observed=y)


def earnings(x: ndarray, y: ndarray) -> None:
    beta = pm.Flat("beta", shape=x.shape[1])
    pm.Normal("y", pt.dot(x, beta), pm.HalfFlat("sigma"), observed=y)


def kidiq(x: ndarray, y: ndarray) -> None:
    beta = pm.Flat("beta", shape=x.shape[1])
    pm.Normal("y", pt.dot(x, beta), pm.HalfCauchy("sigma", 2.5), observed=y)


def blr(x: ndarray, y: ndarray) -> None:
    beta = pm.Normal("beta", 0.0, 10.0, shape=x.shape[1])
    pm.Normal("y", pt.dot(x, beta), pm.HalfNormal("sigma", 10.0), observed=y)


def diamonds(x: ndarray, y: ndarray) -> None:
    b = pm.Normal("b", 0.0, 1.0, shape=x.shape[1])
    intercept = pm.StudentT("Intercept", nu=3.0, mu=8.0, sigma=10.0)
    sigma = pm.HalfStudentT("sigma", nu=3.0, sigma=10.0)
    pm.Normal("y", intercept + pt.dot(x, b), sigma, observed=y)


def ark(lags: ndarray, y: ndarray) -> None:
    alpha = pm.Normal("alpha", 0.0, 10.0)
    beta = pm.Normal("beta", 0.0, 10.0, shape=lags.shape[1])
    pm.Normal("y", alpha + pt.dot(lags, beta), pm.HalfCauchy("sigma", 2.5), observed=y)


def linear_recursion(
    first: TensorVariable, inputs: TensorVariable, decay: TensorVariable
) -> TensorVariable:
    """The sequence z[0] = first, z[t + 1] = inputs[t] + decay * z[t]."""
    rest = pytensor.scan(
        lambda value, z, decay: value + decay * z,
        sequences=inputs,
        outputs_info=first,
        non_sequences=decay,
        return_updates=False,
    )
    return pt.concatenate([first[None], rest])


def garch11(y: ndarray, sigma1: ndarray) -> None:
    mu = pm.Flat("mu")
    alpha0 = pm.HalfFlat("alpha0")
    alpha1 = pm.Uniform("alpha1", 0.0, 1.0)
    beta1 = (1 - alpha1) * pm.Uniform("beta1_fraction", 0.0, 1.0)
    pm.Potential("jacobian", pt.log1p(-alpha1))
    first = pt.constant(sigma1**2, dtype="float64")
    variances = linear_recursion(first, alpha0 + alpha1 * (y[:-1] - mu) ** 2, beta1)
    pm.Normal("y", mu, pt.sqrt(variances), observed=y)


def gauss_mix(y: ndarray) -> None:
    mu = pm.Normal("mu", 0.0, 2.0, shape=2, transform=transforms.ordered, initval=[-1.0, 1.0])
    sigma = pm.HalfNormal("sigma", 2.0, shape=2)
    theta = pm.Beta("theta", 5.0, 5.0)
    first = pt.log(theta) + pm.logp(pm.Normal.dist(mu[0], sigma[0]), y)
    second = pt.log1p(-theta) + pm.logp(pm.Normal.dist(mu[1], sigma[1]), y)
    pm.Potential("y", pt.logaddexp(first, second).sum())


def gp_covariance(
    sq_dist: ndarray, alpha: TensorVariable, rho: TensorVariable, nugget: TensorVariable | float
) -> TensorVariable:
    return alpha**2 * pt.exp(-0.5 * sq_dist / rho**2) + nugget * np.eye(len(sq_dist))


def gp_pois_regr(sq_dist: ndarray, k: ndarray) -> None:
    rho = pm.Gamma("rho", 25.0, 4.0)
    alpha = pm.HalfNormal("alpha", 2.0)
    f_tilde = pm.Normal("f_tilde", 0.0, 1.0, shape=len(k))
    f = pt.linalg.cholesky(gp_covariance(sq_dist, alpha, rho, GP_JITTER)) @ f_tilde
    pm.Poisson("k", pt.exp(f), observed=k.astype(np.int64))


def hmm_log_likelihood(transition: TensorVariable, log_emissions: TensorVariable) -> TensorVariable:
    """The forward algorithm on probabilities, renormalised at each step."""
    shift = pt.maximum(log_emissions[:, 0], log_emissions[:, 1])
    emissions = pt.exp(log_emissions - shift[:, None])
    forwards = pytensor.scan(
        lambda emission, p, rows: emission * (p[0] * rows[0] + p[1] * rows[1]) / (p[0] + p[1]),
        sequences=emissions[1:],
        outputs_info=emissions[0],
        non_sequences=transition,
        return_updates=False,
    )
    return shift.sum() + pt.log(emissions[0].sum()) + pt.log(forwards.sum(1)).sum()


def hmm_example(y: ndarray) -> None:
    theta1 = pm.Dirichlet("theta1", np.ones(2))
    theta2 = pm.Dirichlet("theta2", np.ones(2))
    mu = pm.Normal("mu", [3.0, 10.0], 1.0, transform=POSITIVE_ORDERED)
    log_emissions = pm.logp(pm.Normal.dist(mu, 1.0), y[:, None])
    pm.Potential("y", hmm_log_likelihood(pt.stack([theta1, theta2]), log_emissions))


def build(name: str) -> pm.Model:
    with pm.Model() as model:
        globals()[database.model_name(name)](*database.arguments(name))
    return model
