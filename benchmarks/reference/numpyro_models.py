"""The posteriors of ``pyro_models.py`` in NumPyro, with the same latent sites."""

from collections.abc import Callable

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.nn import logsumexp
from numpyro.distributions import constraints

from benchmarks.reference import database
from benchmarks.reference.database import GP_JITTER


def flat(support: constraints.Constraint, *event_shape: int) -> dist.ImproperUniform:
    return dist.ImproperUniform(support, (), event_shape)


def eight_schools(sigma: Array, y: Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("schools", len(y)):
        theta_trans = numpyro.sample("theta_trans", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Normal(mu + tau * theta_trans, sigma), obs=y)


def earnings(x: Array, y: Array) -> None:
    beta = numpyro.sample("beta", flat(constraints.real_vector, x.shape[1]))
    sigma = numpyro.sample("sigma", flat(constraints.positive))
    numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def kidiq(x: Array, y: Array) -> None:
    beta = numpyro.sample("beta", flat(constraints.real_vector, x.shape[1]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def blr(x: Array, y: Array) -> None:
    beta = numpyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10.0))
    numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def diamonds(x: Array, y: Array) -> None:
    b = numpyro.sample("b", dist.Normal(0.0, 1.0).expand([x.shape[1]]))
    intercept = numpyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    numpyro.sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)


def ark(lags: Array, y: Array) -> None:
    alpha = numpyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = numpyro.sample("beta", dist.Normal(0.0, 10.0).expand([lags.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y)


def linear_recursion(first: Array, inputs: Array, decay: Array) -> Array:
    """The sequence z[0] = first, z[t + 1] = inputs[t] + decay * z[t]."""
    last, rest = lax.scan(lambda z, value: (value + decay * z, z), first, inputs)
    return jnp.append(rest, last)


def garch11(y: Array, sigma1: Array) -> None:
    mu = numpyro.sample("mu", flat(constraints.real))
    alpha0 = numpyro.sample("alpha0", flat(constraints.positive))
    alpha1 = numpyro.sample("alpha1", dist.Uniform(0.0, 1.0))
    beta1 = (1 - alpha1) * numpyro.sample("beta1_fraction", dist.Uniform(0.0, 1.0))
    numpyro.factor("jacobian", jnp.log1p(-alpha1))
    variances = linear_recursion(sigma1**2, alpha0 + alpha1 * (y[:-1] - mu) ** 2, beta1)
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def gauss_mix(y: Array) -> None:
    mu = numpyro.sample("mu", flat(constraints.ordered_vector, 2))
    numpyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0).expand([2]))
    theta = numpyro.sample("theta", dist.Beta(5.0, 5.0))
    first = jnp.log(theta) + dist.Normal(mu[0], sigma[0]).log_prob(y)
    second = jnp.log1p(-theta) + dist.Normal(mu[1], sigma[1]).log_prob(y)
    numpyro.factor("y", jnp.logaddexp(first, second).sum())


def gp_cholesky(sq_dist: Array, alpha: Array, rho: Array, nugget: Array | float) -> Array:
    cov = alpha**2 * jnp.exp(-0.5 * sq_dist / rho**2) + nugget * jnp.eye(len(sq_dist))
    return jnp.linalg.cholesky(cov)


def gp_pois_regr(sq_dist: Array, k: Array) -> None:
    rho = numpyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2.0))
    f_tilde = numpyro.sample("f_tilde", dist.Normal(0.0, 1.0).expand([len(k)]))
    f = gp_cholesky(sq_dist, alpha, rho, GP_JITTER) @ f_tilde
    numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def hmm_log_likelihood(transition: Array, log_emissions: Array) -> Array:
    log_transition = jnp.log(transition)

    def step(forward: Array, log_emission: Array) -> tuple[Array, None]:
        joint = forward[:, None] + log_transition
        return jnp.logaddexp(joint[0], joint[1]) + log_emission, None

    return logsumexp(lax.scan(step, log_emissions[0], log_emissions[1:])[0])


def hmm_example(y: Array) -> None:
    theta1 = numpyro.sample("theta1", dist.Dirichlet(jnp.ones(2)))
    theta2 = numpyro.sample("theta2", dist.Dirichlet(jnp.ones(2)))
    mu = numpyro.sample("mu", flat(constraints.positive_ordered_vector, 2))
    numpyro.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1.0).log_prob(mu).sum())
    log_emissions = dist.Normal(mu, 1.0).log_prob(y[:, None])
    numpyro.factor("y", hmm_log_likelihood(jnp.stack([theta1, theta2]), log_emissions))


def build(name: str) -> tuple[Callable[..., None], tuple[Array, ...]]:
    """The model and its positional arguments."""
    return globals()[database.model_name(name)], tuple(map(jnp.asarray, database.arguments(name)))
