"""NumPyro's NUTS, with each chain compiled whole, warm-up included."""

from functools import partial

import jax
import numpyro
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs

from benchmarks.applied import models as applied_models
from benchmarks.discrete import numpyro_models as discrete_models
from benchmarks.plan import Job
from benchmarks.reference import numpyro_models as reference_models
from benchmarks.timing import Figures, Run, cold_and_warm
from benchmarks.width import numpyro_models as width_models


def race(job: Job) -> Figures:
    numpyro.enable_x64()
    numpyro.set_host_device_count(1 if job.on_one_thread else job.chains)
    models = {"width": width_models, "discrete": discrete_models}.get(job.suite, reference_models)
    applied = partial(applied_models.build, library="numpyro")
    model, args = (applied if job.suite == "applied" else models.build)(job.posterior)

    def chain(key: jax.Array) -> dict[str, jax.Array]:
        kernel = NUTS(model, dense_mass=job.sampler == "numpyro-dense")
        if job.suite == "discrete":
            kernel = DiscreteHMCGibbs(kernel)
        mcmc = MCMC(kernel, num_warmup=job.draws, num_samples=job.draws, progress_bar=False)
        mcmc.run(key, *args)
        return mcmc.get_samples()

    def keys(seed: int) -> jax.Array:
        return jax.random.split(jax.random.PRNGKey(seed), job.chains)

    def set_up() -> Run:
        in_turn = jax.jit(partial(jax.lax.map, chain))
        chains = (in_turn if job.on_one_thread else jax.pmap(chain)).lower(keys(job.seed)).compile()
        return lambda seed: jax.device_get(chains(keys(seed)))

    return cold_and_warm(set_up, job, set_up_compiles=True)
