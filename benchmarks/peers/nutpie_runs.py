"""nutpie's NUTS on the PyMC models."""

import nutpie

from benchmarks.plan import Job
from benchmarks.reference import pymc_models
from benchmarks.reference.database import Arrays
from benchmarks.timing import Figures, Run, cold_and_warm


def race(job: Job) -> Figures:
    def set_up() -> Run:
        compiled = nutpie.compile_pymc_model(pymc_models.build(job.posterior))

        def run(seed: int) -> Arrays:
            trace = nutpie.sample(
                compiled,
                draws=job.draws,
                tune=job.draws,
                chains=job.chains,
                seed=seed,
                save_warmup=False,
                progress_bar=False,
                low_rank_modified_mass_matrix=job.sampler == "nutpie-low-rank",
            )
            return {site: draws.values for site, draws in trace.posterior.items()}

        return run

    return cold_and_warm(set_up, job, set_up_compiles=True)
