"""PyMC's SMC with its default kernel and number of particles, on one chain."""

import logging

import numpy as np
import pymc as pm

from benchmarks import evidence
from benchmarks.plan import Job
from benchmarks.timing import Figures


def tempered(job: Job) -> Figures:
    logging.getLogger("pymc").setLevel(logging.ERROR)
    x, y = evidence.regression(job)
    with pm.Model() as model:
        slopes = pm.Normal("b", 0, evidence.PRIOR_SD, shape=x.shape[1])
        if evidence.has_counts(job):
            pm.Poisson("y", pm.math.exp(x @ slopes), observed=y.astype(int))
        else:
            pm.Normal("y", x @ slopes, 1, observed=y)

    def log_evidence(seed: int) -> float:
        trace = pm.sample_smc(
            model=model,
            chains=1,
            random_seed=seed,
            progressbar=False,
            compute_convergence_checks=False,
        )
        stages = np.hstack(trace.sample_stats["log_marginal_likelihood"].values.ravel())
        return float(np.nanmax(stages.astype(float)))  # NaN at every stage but the last

    return evidence.cost_of_evidence(job, log_evidence)
