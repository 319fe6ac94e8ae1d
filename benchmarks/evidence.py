"""Models whose evidence is known, and the cost of a sampler's estimate of it."""

import time
from collections.abc import Callable

import numpy as np
from scipy import stats

from benchmarks.plan import Job
from benchmarks.timing import Figures

PRIOR_SD, ROWS, PARTICLES = 2.0, 200, 4000
BUDGET_S, LEAST_RUNS = 4.0, 2


def has_counts(job: Job) -> bool:
    """Whether y is Poisson with log rate x b, which skews the posterior. Else it is N(x b, 1)."""
    return job.posterior.startswith("counts")


def regression(job: Job) -> tuple[np.ndarray, np.ndarray]:
    """Correlated columns, or one small count for each slope. The case's name ends in its size."""
    size, random = int(job.posterior.split("-")[1]), np.random.default_rng(0)
    if has_counts(job):
        return np.eye(size), np.arange(size) % 3.0
    x = random.normal(size=(ROWS, size)) + 0.5 * random.normal(size=(ROWS, 1))
    return x, x @ random.normal(size=size) + random.normal(size=ROWS)


def exact_log_evidence(job: Job) -> float:
    x, y = regression(job)
    if not has_counts(job):
        return stats.multivariate_normal(cov=PRIOR_SD**2 * x @ x.T + np.eye(ROWS)).logpdf(y)
    slopes, step = np.linspace(-20, 20, 4001, retstep=True)
    likelihoods = stats.poisson.pmf(y[:, None], np.exp(slopes))
    return np.log(likelihoods @ stats.norm.pdf(slopes, 0, PRIOR_SD) * step).sum()


def cost_of_evidence(job: Job, log_evidence: Callable[[int], float]) -> Figures:
    """The time and the error of an estimate, over as many runs as the budget allows."""
    exact = exact_log_evidence(job)
    errors: list[float] = []
    times: list[float] = []
    while len(times) < LEAST_RUNS or sum(times) + times[-1] < BUDGET_S:
        start = time.perf_counter()
        errors.append(log_evidence(1000 * job.seed + len(times)) - exact)
        times.append(time.perf_counter() - start)
    return {
        "runs": len(times),
        "first_s": times[0],
        "best_s": min(times),
        "rms_error": float(np.mean(np.square(errors))) ** 0.5,
    }
