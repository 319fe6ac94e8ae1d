"""Runs of our kernels, in either driver, and of Pyro's NUTS."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import pyro.infer
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from benchmarks.applied import models as applied_models
from benchmarks.discrete import pyro_models as discrete_models
from benchmarks.plan import PYRO_NUTS, Job
from benchmarks.reference import pyro_models as reference_models
from benchmarks.reference.database import Arrays
from benchmarks.timing import Figures, Run, cold_and_warm, seconds
from benchmarks.width import pyro_models as width_models

STEPS_PER_DRAW = 100


def kernel_and_driver(sampler: str) -> tuple[Callable[..., MCMCKernel], type[pyro.infer.MCMC]]:
    if sampler == PYRO_NUTS:
        return partial(pyro.infer.NUTS, jit_compile=True, full_mass=True), pyro.infer.MCMC
    import pyro_samplers  # Pyro's own NUTS is measured in a process that has never loaded us

    kernel, _, stock = sampler.partition("-")
    return getattr(pyro_samplers, kernel), pyro.infer.MCMC if stock else pyro_samplers.MCMC


def race(job: Job) -> Figures:
    models = {"width": width_models, "discrete": discrete_models}.get(job.suite, reference_models)
    build = (
        partial(applied_models.build, library="pyro") if job.suite == "applied" else models.build
    )
    model, args = build(job.posterior)
    make_kernel, driver = kernel_and_driver(job.sampler)
    driver = partial(driver, num_threads=1) if job.on_one_thread else driver
    notes: Figures = {}

    def set_up() -> Run:
        kernel = make_kernel(model)
        mcmc = driver(kernel, num_samples=job.draws, num_chains=job.chains, disable_progbar=True)

        def run(seed: int) -> Arrays:
            pyro.set_rng_seed(seed)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                mcmc.run(*args)
            notes["warned"] = any(w.category.__name__ == "SamplingWarning" for w in caught)
            notes["backend"] = getattr(kernel, "backend", None)
            notes["backend_reason"] = getattr(kernel, "backend_reason", None)
            return {site: x.numpy() for site, x in mcmc.get_samples(group_by_chain=True).items()}

        return run

    return cold_and_warm(set_up, job, set_up_compiles=False) | notes


def textbook_kernel(algorithm: str, model: Callable[..., None], **options: Any) -> MCMCKernel:
    """MALA or a random walk: one evaluation of the model for each transition."""
    from pyro_samplers import Langevin, MetropolisHastings
    from pyro_samplers.proposals import RandomWalk

    if algorithm == "mala":
        return Langevin(model, num_steps=1, **options)
    return MetropolisHastings(model, proposal=RandomWalk(), **options)


def seconds_per_draw(
    driver: type[pyro.infer.MCMC], kernel: MCMCKernel, args: tuple[Tensor, ...], draws: int
) -> float:
    """The cost of one more draw: a long run less a short one, which cancels the fixed costs."""

    def run(num_samples: int) -> None:
        pyro.set_rng_seed(0)
        driver(kernel, num_samples=num_samples, warmup_steps=200, disable_progbar=True).run(*args)

    short = seconds(partial(run, 100), repeats=3)
    return (seconds(partial(run, 100 + draws), repeats=2) - short) / draws


def steps(job: Job) -> Figures:
    """Microseconds per transition of one chain, preconditioner included."""
    from pyro_samplers import MCMC

    model, args = reference_models.build(job.posterior)
    figures = {}
    for algorithm in ("mala", "random-walk"):
        kernel = textbook_kernel(algorithm, model, thinning=STEPS_PER_DRAW)
        per_draw = seconds_per_draw(MCMC, kernel, args, 2 * job.draws)
        figures[f"{algorithm}_us"] = 1e6 * per_draw / STEPS_PER_DRAW
    return figures
