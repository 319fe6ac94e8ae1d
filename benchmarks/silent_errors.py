"""Counts the runs that were wrong and gave no warning. docs/correctness.md has the method."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch

import pyro_samplers
from benchmarks import scoring
from benchmarks.applied import models as applied
from benchmarks.applied.reference import applied_reference
from benchmarks.hard_targets import ONE_MODE, PROBABILITIES, SEVERAL_MODES
from benchmarks.plan import SILENT_RUNS, Job
from benchmarks.reference import pyro_models as reference_models
from benchmarks.reference.database import Arrays
from benchmarks.timing import Figures

HARD_TARGETS = ONE_MODE | SEVERAL_MODES


def quantile_error(draws: Arrays, quantile: Callable[[float], float]) -> float:
    """The largest error of the share of draws below a quantile, in standard errors."""
    v, errors = next(scoring.parameters(draws["v"])), []
    for p in PROBABILITIES:
        below = (v < quantile(p)).astype(np.float64)
        ess = scoring.mean_ess(below) if below.std() else below.size
        errors.append(abs(below.mean() - p) / math.sqrt(p * (1 - p) / ess))
    return max(errors)


def applied_error(draws: Arrays, name: str) -> float:
    return scoring.worst_error(applied.scored(draws), applied_reference(name, draws))


def count(job: Job) -> Figures:
    """Default runs with consecutive seeds. ``Tempered`` is around ``Langevin``."""
    error_of: Callable[[Arrays], float]
    args: tuple[Any, ...] = ()
    if job.posterior in HARD_TARGETS:
        torch.set_default_dtype(torch.float64)
        model, quantile = HARD_TARGETS[job.posterior]
        error_of = partial(quantile_error, quantile=quantile)
    elif job.posterior in applied.MODELS:
        model, args = applied.build(job.posterior, "pyro")
        error_of = partial(applied_error, name=job.posterior)
    else:
        model, args = reference_models.build(job.posterior)
        error_of = partial(
            scoring.worst_error, reference=scoring.posteriordb_reference(job.posterior)
        )
    inner = pyro_samplers.Langevin(model) if job.sampler == "Tempered" else model
    kernel = getattr(pyro_samplers, job.sampler.removesuffix("-lone"))(inner)
    mcmc = pyro_samplers.MCMC(kernel, job.draws, num_chains=job.chains, disable_progbar=True)
    seeds = np.arange(SILENT_RUNS) + SILENT_RUNS * job.seed
    errors, warned = np.zeros(len(seeds)), np.zeros(len(seeds), dtype=bool)
    for index, seed in enumerate(seeds.tolist()):
        pyro.set_rng_seed(seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mcmc.run(*args)
        warned[index] = any(w.category is pyro_samplers.SamplingWarning for w in caught)
        errors[index] = error_of({n: x.numpy() for n, x in mcmc.get_samples(None, True).items()})
    wrong = ~(errors <= scoring.MAX_Z)
    return {
        "runs": len(seeds),
        "warned": int(warned.sum()),
        "wrong": int(wrong.sum()),
        "silently_wrong": int((wrong & ~warned).sum()),
        "worst_silent_z": float(errors[~warned].max(initial=0)),
        "silent_seeds": " ".join(map(str, seeds[wrong & ~warned])),
    }
