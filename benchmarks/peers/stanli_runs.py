"""stanli's NUTS on posteriordb's Stan programs, on as many cores as ours has."""

import re

import numpy as np
import stanli

from benchmarks.plan import LONG_RUN, Job
from benchmarks.reference import database
from benchmarks.reference.database import Arrays
from benchmarks.timing import Figures, Run, cold_and_warm

LONG_RUN_THINNING = 5


def race(job: Job) -> Figures:
    # No other sampler computes the generated quantities.
    unwanted = r"//[^\n]*|/\*.*?\*/|generated quantities.*"
    program = re.sub(unwanted, "", database.stan_program(job.posterior), flags=re.S)
    declarations = re.search(r"^parameters\s*\{(.*?)\}", program, flags=re.S | re.M)[1]
    sites = re.findall(r"(\w+)\s*;", declarations)
    data, notes = database.data(job.posterior), {}
    settings = {
        "samples": job.draws,
        "metric": "dense_e" if job.sampler == "stanli-dense" else "diag_e",
        "parallel_chains": 1 if job.on_one_thread else None,
    }
    if job.sampler == LONG_RUN:
        settings = {"samples": LONG_RUN_THINNING * job.draws, "thin": LONG_RUN_THINNING}
        settings["delta"] = 0.95
        if job.posterior.startswith("seeds"):  # centred, Stan misses the funnel's neck
            program = re.sub(r"(vector)(\[I\] b;)", r"\1<multiplier=inv_sqrt(tau)>\2", program)

    def set_up() -> Run:
        model = stanli.Model(stan_code=program, data=data, fast_math=True)

        def run(seed: int) -> Arrays:
            fit = model.sample(
                chains=job.chains, warmup=job.draws, seed=seed, refresh=0, **settings
            )
            notes["divergences"] = int(fit["divergent__"].sum())
            draws = {site: np.stack(np.split(fit[site], job.chains)) for site in sites}
            if job.posterior.startswith("garch"):
                draws["beta1_fraction"] = draws.pop("beta1") / (1 - draws["alpha1"])
            return draws

        return run

    return cold_and_warm(set_up, job, set_up_compiles=True) | notes
