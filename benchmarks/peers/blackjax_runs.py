"""BlackJAX's MALA and random walk on the NumPyro models."""

from typing import Any

import blackjax
import jax
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import initialize_model

from benchmarks.plan import Job
from benchmarks.reference import numpyro_models
from benchmarks.timing import Figures, seconds

STEPS = 50_000
# A step costs the same whatever its size, and a small one keeps the untuned chain finite.
SCALE = 1e-3


def microseconds_per_step(algorithm: Any, position: jax.Array, key: jax.Array) -> float:
    @jax.jit
    def chain(state: Any, keys: jax.Array) -> Any:
        return jax.lax.scan(lambda state, key: (algorithm.step(key, state)[0], None), state, keys)

    state, keys = algorithm.init(position), jax.random.split(key, STEPS)
    # The first of the repeats compiles.
    return 1e6 * seconds(lambda: jax.block_until_ready(chain(state, keys)), repeats=3) / STEPS


def steps(job: Job) -> Figures:
    """Microseconds per transition of one chain, with no preconditioner and no draws kept."""
    numpyro.enable_x64()
    model, args = numpyro_models.build(job.posterior)
    key = jax.random.PRNGKey(job.seed)
    info = initialize_model(key, model, model_args=args)
    # On one flat vector BlackJAX draws its noise once a step, not once a site.
    position, unflatten = ravel_pytree(info.param_info.z)

    def log_density(point: jax.Array) -> jax.Array:
        return -info.potential_fn(unflatten(point))

    mala = blackjax.mala(log_density, SCALE**2)
    random_walk = blackjax.additive_step_random_walk.normal_random_walk(log_density, SCALE)
    return {
        "mala_us": microseconds_per_step(mala, position, key),
        "random-walk_us": microseconds_per_step(random_walk, position, key),
    }
