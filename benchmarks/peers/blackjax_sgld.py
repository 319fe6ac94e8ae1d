"""The cost of one step of BlackJAX's SGLD."""

from typing import Any

import blackjax
import jax
import jax.numpy as jnp
from blackjax.sgmcmc import gradients

from benchmarks.minibatch_data import BATCH_SIZES, logistic_data, rows_of
from benchmarks.plan import Job
from benchmarks.timing import Figures, seconds

STEPS = 10_000


def log_prior(weights: jax.Array) -> jax.Array:
    return -weights @ weights / 2


def log_likelihood(weights: jax.Array, row: tuple[jax.Array, jax.Array]) -> jax.Array:
    logit = row[0] @ weights
    return row[1] * logit - jax.nn.softplus(logit)


def microseconds_per_step(estimator: Any, data: Any, batch_size: int, key: jax.Array) -> float:
    sgld = blackjax.sgld(estimator)

    @jax.jit
    def chain(x: jax.Array, y: jax.Array, keys: jax.Array) -> Any:
        def step(weights: jax.Array, pair: jax.Array) -> tuple[jax.Array, None]:
            rows = jax.random.randint(pair[0], (batch_size,), 0, len(y))
            return sgld.step(pair[1], weights, (x[rows], y[rows]), 1e-9), None

        return jax.lax.scan(step, jnp.zeros(x.shape[1]), keys)[0]

    keys = jax.random.split(key, (STEPS, 2))
    # The first of the repeats compiles.
    return 1e6 * seconds(lambda: chain(*data, keys).block_until_ready(), repeats=3) / STEPS


def steps(job: Job) -> Figures:
    """Microseconds per step of one chain, the draw of the minibatch included."""
    jax.config.update("jax_enable_x64", True)
    x, y = data = tuple(map(jnp.asarray, logistic_data(rows_of(job.posterior))))
    plain = gradients.grad_estimator(log_prior, log_likelihood, len(y))
    cancelled = gradients.control_variates(plain, jnp.full(x.shape[1], 0.1), data)
    key = jax.random.PRNGKey(job.seed)
    return {
        f"{label}-{batch_size}_us": microseconds_per_step(estimator, data, batch_size, key)
        for batch_size in BATCH_SIZES
        for label, estimator in (("sgld", plain), ("sgld-cv", cancelled))
    }
