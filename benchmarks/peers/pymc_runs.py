"""PyMC's own sampler, with the steps that it assigns by itself."""

import os

import pymc as pm
from pymc.sampling.mcmc import assign_step_methods, instantiate_steppers

from benchmarks.discrete import pymc_models
from benchmarks.plan import Job
from benchmarks.reference.database import Arrays
from benchmarks.timing import Figures, Run, cold_and_warm


def race(job: Job) -> Figures:
    def set_up() -> Run:
        model = pymc_models.build(job.posterior)
        # As pm.sample would, but once, so that a warm run compiles no steps.
        step = pm.CompoundStep(instantiate_steppers(model, *assign_step_methods(model)))

        def run(seed: int, draws: int = job.draws, chains: int = job.chains) -> Arrays:
            trace = pm.sample(
                draws,
                tune=draws,
                chains=chains,
                cores=min(chains, os.cpu_count() or 1),
                step=step,
                model=model,
                random_seed=seed,
                progressbar=False,
                compute_convergence_checks=False,
            )
            return {site: x.values for site, x in trace.posterior.items()}

        untuned = step.sampling_state
        run(0, draws=1, chains=1)  # compiles the rest
        step.sampling_state = untuned
        return run

    return cold_and_warm(set_up, job, set_up_compiles=True)
