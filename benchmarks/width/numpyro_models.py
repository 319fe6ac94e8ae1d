"""The models of ``pyro_models.py`` in NumPyro, with the same latent sites."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax

from benchmarks.width.data import HIDDEN_UNITS, SIMULATORS


def logistic(x: Array, y: Array) -> None:
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 2.5))
    beta = numpyro.sample("beta", dist.Normal(0.0, 1.0).expand([x.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=intercept + x @ beta), obs=y)


def hierarchical(group: Array, x: Array, y: Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfNormal(1.0))
    slope = numpyro.sample("slope", dist.Normal(0.0, 5.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    with numpyro.plate("groups", int(np.asarray(group).max()) + 1):
        effect = numpyro.sample("effect", dist.Normal(mu, tau))
    numpyro.sample("y", dist.Normal(effect[group] + slope * x, sigma), obs=y)


def stochastic_volatility(returns: Array) -> None:
    start = numpyro.sample("start", dist.Normal(0.0, 2.0))
    step_scale = numpyro.sample("step_scale", dist.Exponential(20.0))
    steps = numpyro.sample("steps", dist.Normal(0.0, 1.0).expand([len(returns)]))
    log_variance = start + step_scale * jnp.cumsum(steps)
    numpyro.sample("returns", dist.Normal(0.0, jnp.exp(log_variance / 2)), obs=returns)


def item_response(correct: Array) -> None:
    with numpyro.plate("people", correct.shape[0], dim=-2):
        ability = numpyro.sample("ability", dist.Normal(0.0, 1.0))
    with numpyro.plate("items", correct.shape[1], dim=-1):
        difficulty = numpyro.sample("difficulty", dist.Normal(0.0, 1.0))
        discrimination = numpyro.sample("discrimination", dist.LogNormal(0.0, 0.5))
    logits = discrimination * (ability - difficulty)
    numpyro.sample("correct", dist.Bernoulli(logits=logits), obs=correct)


def gaussian_process(x: Array, y: Array) -> None:
    amplitude = numpyro.sample("amplitude", dist.LogNormal(0.0, 1.0))
    length = numpyro.sample("length", dist.LogNormal(0.0, 1.0))
    noise = numpyro.sample("noise", dist.LogNormal(-1.0, 1.0))
    kernel = amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    covariance = kernel + (noise**2 + 1e-6) * jnp.eye(len(x))
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


def neural_network(x: Array, y: Array) -> None:
    def weights(name: str, *shape: int) -> Array:
        return numpyro.sample(name, dist.Normal(0.0, 1.0).expand(shape))

    hidden = x @ weights("hidden_weight", x.shape[1], HIDDEN_UNITS)
    hidden = jnp.tanh(hidden + weights("hidden_bias", HIDDEN_UNITS))
    mean = hidden @ weights("output_weight", HIDDEN_UNITS) + weights("output_bias")
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


def python_loop(y: Array) -> None:
    """A scan, as a NumPyro user would write it: JAX compiles a long Python loop very slowly."""
    start = numpyro.sample("start", dist.Normal(0.0, 1.0))
    smoothing = numpyro.sample("smoothing", dist.Beta(2.0, 2.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    _, forecasts = lax.scan(lambda level, y: (level + smoothing * (y - level), level), start, y)
    numpyro.sample("y", dist.Normal(forecasts, sigma), obs=y)


def build(name: str, **sizes: int) -> tuple[Callable[..., None], tuple[Array, ...]]:
    """The model and its positional arguments."""
    return globals()[name], tuple(map(jnp.asarray, SIMULATORS[name](**sizes)))
