"""Conjugate regressions, and the cost of a sampler's estimate of their evidence."""

import time
from collections.abc import Callable

import numpy as np
from scipy.stats import multivariate_normal

from benchmarks.plan import Job
from benchmarks.timing import Figures

PRIOR_SD, ROWS, PARTICLES = 2.0, 200, 4000
BUDGET_S = 8.0


def regression(job: Job) -> tuple[np.ndarray, np.ndarray]:
    """Correlated columns and unit noise. The case is named for its size, as in regression-10."""
    size, random = int(job.posterior.split("-")[1]), np.random.default_rng(0)
    x = random.normal(size=(ROWS, size)) + 0.5 * random.normal(size=(ROWS, 1))
    return x, x @ random.normal(size=size) + random.normal(size=ROWS)


def cost_of_evidence(job: Job, log_evidence: Callable[[int], float]) -> Figures:
    """Repeat while the budget lasts. The error falls as one over the root of the time spent, so
    the mean squared error times the warm seconds compares samplers at equal error.
    """
    x, y = regression(job)
    exact = multivariate_normal(cov=PRIOR_SD**2 * x @ x.T + np.eye(ROWS)).logpdf(y)
    errors: list[float] = []
    times: list[float] = []
    while not times or sum(times) + times[-1] < BUDGET_S:
        start = time.perf_counter()
        errors.append(log_evidence(1000 * job.seed + len(times)) - exact)
        times.append(time.perf_counter() - start)
    squared_error, warm_s = float(np.mean(np.square(errors))), min(times)
    return {
        "runs": len(times),
        "first_s": times[0],
        "best_s": warm_s,
        "rms_error": squared_error**0.5,
        "seconds_for_error_0.1": warm_s * squared_error / 0.1**2,
    }
