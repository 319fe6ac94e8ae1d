"""NumPyro's NUTS with its chains vectorised, compiled whole, warm-up included."""

import jax
import numpyro
from numpyro.infer import MCMC, NUTS

from benchmarks.plan import Job
from benchmarks.timing import Figures, Run, cold_and_warm
from benchmarks.width.data import logistic as simulate
from benchmarks.width.numpyro_models import logistic


def race(job: Job) -> Figures:
    _, rows, device = job.posterior.split("-")
    numpyro.set_platform(device)
    args = [jax.numpy.asarray(array) for array in simulate(int(rows))]

    @jax.jit
    def chains(key: jax.Array, *args: jax.Array) -> dict[str, jax.Array]:
        sizes = {"num_warmup": job.draws, "num_samples": job.draws, "num_chains": job.chains}
        mcmc = MCMC(NUTS(logistic), **sizes, chain_method="vectorized", progress_bar=False)
        mcmc.run(key, *args)
        return mcmc.get_samples(group_by_chain=True)

    def set_up() -> Run:
        return lambda seed: jax.device_get(chains(jax.random.PRNGKey(seed), *args))

    return cold_and_warm(set_up, job, set_up_compiles=False)
