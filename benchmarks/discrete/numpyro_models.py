"""The discrete examples in NumPyro, with the same latent sites."""

from collections.abc import Callable

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from benchmarks.discrete.data import DATA


def assignments(y: Array) -> None:
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(2)))
    lower = numpyro.sample("lower", dist.Normal(0.0, 5.0))
    gap = numpyro.sample("gap", dist.HalfNormal(5.0))
    with numpyro.plate("point", len(y)):
        component = numpyro.sample("component", dist.Categorical(weights))
        numpyro.sample("y", dist.Normal(jnp.stack([lower, lower + gap])[component], 1.0), obs=y)


def change_point(counts: Array) -> None:
    change = numpyro.sample("change", dist.DiscreteUniform(0, len(counts) - 1))
    early = numpyro.sample("early", dist.Exponential(1.0))
    late = numpyro.sample("late", dist.Exponential(1.0))
    rate = jnp.where(jnp.arange(len(counts)) < change, early, late)
    with numpyro.plate("year", len(counts)):
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)


def spike_and_slab(x: Array, y: Array) -> None:
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    with numpyro.plate("predictor", x.shape[1]):
        included = numpyro.sample("included", dist.Bernoulli(0.3))
        slab = numpyro.sample("slab", dist.Normal(0.0, 1.0))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(x @ (included * slab), sigma), obs=y)


def build(name: str) -> tuple[Callable[..., None], tuple[Array, ...]]:
    return globals()[name], tuple(map(jnp.asarray, DATA[name]()))
