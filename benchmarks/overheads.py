"""Costs other than the sampling itself, and how costs grow. Each function is one measurement."""

import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.integrator import potential_grad
from torch import Tensor

from benchmarks.plan import Job
from benchmarks.pyro_runs import seconds_per_draw, textbook_kernel
from benchmarks.timing import Figures, seconds
from benchmarks.width import pyro_models as width_models
from models import eight_schools
from pyro_samplers import MCMC, SIR, Langevin, MetropolisHastings, PlainLangevin, to_arviz

CompiledModel = tuple[Callable[..., None], tuple[Tensor, ...]]


def schools() -> CompiledModel:
    torch.set_default_dtype(torch.float64)
    return eight_schools.model, eight_schools.data()


def independent_normals(scales: Tensor) -> None:
    pyro.sample("x", dist.Normal(0.0, scales).to_event(1))


def torch_transition(job: Job) -> Figures:
    """A transition on the torch back end, against Pyro evaluating what that transition needs."""
    model, args = schools()
    kernel = textbook_kernel(job.posterior, model, thinning=10, backend="torch")
    transition = seconds_per_draw(MCMC, kernel, args, draws=200) / 10
    params, potential, _, _ = initialize_model(model, args)

    def evaluate() -> object:
        return potential_grad(potential, params) if job.posterior == "mala" else potential(params)

    with pyro.validation_enabled(False):  # as in Pyro's driver
        bare = seconds(lambda: [evaluate() for _ in range(500)], repeats=3) / 500
    return {"transition_us": 1e6 * transition, "bare_us": 1e6 * bare, "ratio": transition / bare}


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, ru_maxrss also counts the parent process
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def scaling(job: Job) -> Figures:
    """Cold time and added peak memory of one chain of Langevin."""
    axis, factor = job.posterior.removesuffix("x").split("-")
    size, draws = 10_000 * int(factor), 100
    model, args = schools()
    if axis == "rows":
        model, args = width_models.build("logistic", rows=size, columns=10)
    elif axis == "dimensions":
        model, args = independent_normals, (torch.logspace(-1, 1, size),)
    else:
        draws = size
    pyro.set_rng_seed(job.seed)
    kernel = Langevin(model)
    mcmc = MCMC(kernel, num_samples=draws, warmup_steps=200, disable_progbar=True)
    before = peak_megabytes()
    figures = {"size": size, "seconds": seconds(lambda: mcmc.run(*args))}
    figures["added_MB"] = peak_megabytes() - before
    figures["evaluations_per_draw"] = float(to_arviz(mcmc).sample_stats["n_steps"].mean())
    return {**figures, "backend": kernel.backend}


def export(job: Job) -> Figures:
    """`to_arviz` with its pointwise log likelihood. The first call may also import ArviZ."""
    logistic = job.posterior == "logistic"
    model, args = width_models.build("logistic", rows=1000, columns=25) if logistic else schools()
    pyro.set_rng_seed(job.seed)
    mcmc = MCMC(Langevin(model), num_samples=job.draws, num_chains=job.chains, disable_progbar=True)
    return {
        "sampling_s": seconds(lambda: mcmc.run(*args)),
        "first_call_s": seconds(lambda: to_arviz(mcmc).log_likelihood),
        "second_call_s": seconds(lambda: to_arviz(mcmc).log_likelihood),
    }


def import_time(job: Job) -> Figures:
    """Importing Pyro, and then us, in a new interpreter."""
    script = (
        "from time import perf_counter as now; start = now(); import pyro; middle = now(); "
        "import pyro_samplers; print(middle - start, now() - middle)"
    )
    pyro_s, ours_s = map(float, subprocess.check_output([sys.executable, "-c", script]).split())
    return {"pyro_s": pyro_s, "added_s": ours_s}


class IdleKernel(MCMCKernel):
    """Stays where it is, so that a run costs only what the driver costs."""

    initial_params: Any = None

    def __init__(self, params: dict[str, Tensor]) -> None:
        self.initial_params = params
        self.transforms: dict[str, Any] = {}

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        return params


def driver_share(job: Job) -> Figures:
    """Microseconds per draw in `pyro.infer.MCMC`: the driver's own, and what each kernel adds."""
    model, args = schools()
    params, *_ = initialize_model(model, args)

    def microseconds(kernel: MCMCKernel) -> float:
        return 1e6 * seconds_per_draw(pyro.infer.MCMC, kernel, args, draws=10_000)

    figures = {"driver_us": microseconds(IdleKernel(params))}
    for kernel in (Langevin, MetropolisHastings, SIR, PlainLangevin):
        figures[f"{kernel.__name__}_adds_us"] = microseconds(kernel(model)) - figures["driver_us"]
    return figures
