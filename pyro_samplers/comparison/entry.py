"""One kernel's run in a comparison: its figures, and any reason to doubt it."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pyro.infer import HMC
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from ..diagnostics.convergence import Elements, elements, largest_r_hat, smallest_ess
from ..diagnostics.warning import SamplingWarning
from ..driver.mcmc import MCMC
from ..export.replay import Replay, preserved_random_state
from ..kernels import Kernel
from ..target.program import Program
from .faults import require_gradient, support_faults

_INTERRUPTED = "Interrupted."
_LARGEST_R_HAT = 1.1  # loose, since short runs pass 1.01 by chance
_TOLERATED_DIVERGENCES = 0.01


class Settings(NamedTuple):
    """The arguments of ``MCMC`` that all runs share."""

    num_samples: int
    warmup_steps: int
    num_chains: int
    disable_progbar: bool


class Entry(NamedTuple):
    """One kernel's run, with its figures and notes."""

    mcmc: Any  #: None if it failed
    notes: list[str]
    elements: Elements = {}
    figures: Mapping[str, float] = {}
    is_wrong: bool = False  #: known to be, whatever its diagnostics say
    is_doubtful: bool = False  #: by its diagnostics


def enter(kernel: Any, program: Program, settings: Settings, is_reference: bool) -> Entry:
    """Run one kernel. One that the user chose as the reference is run even where it would crawl."""
    counter = _Counter()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SamplingWarning)
            kernel = kernel if isinstance(kernel, MCMCKernel) else kernel(program.model)
            model = getattr(kernel, "model", None)  # an instance has its own, or a potential_fn
            if isinstance(kernel, HMC) and model is not None and not is_reference:
                require_gradient(program._replace(model=model))
            mcmc = _on_one_core(kernel, settings, counter)
            start = time.perf_counter()
            mcmc.run(*program.args, **program.kwargs)
            seconds = time.perf_counter() - start
    except KeyboardInterrupt:  # the runs that have finished are worth keeping
        return Entry(None, [_INTERRUPTED])
    except Exception as error:  # Pyro refuses a model with errors of many types
        reason = " ".join(str(error).split("Trace Shapes")[0].split())
        return Entry(None, [f"{type(error).__name__}: {reason}"])
    if mcmc.num_samples < settings.num_samples:  # our driver keeps what it has on Ctrl-C
        return Entry(None, [_INTERRUPTED])
    draws, faults = mcmc.get_samples(group_by_chain=True), []
    if model is not None:
        with preserved_random_state(next(iter(draws.values())).device):
            replay = Replay(program._replace(model=model), draws)
            faults = [] if isinstance(kernel, Kernel) else support_faults(replay)
        draws = replay.exported_draws()
    figures = _figures(mcmc, draws, seconds, counter.total)
    doubts = [] if faults or isinstance(kernel, Kernel) else _doubts(figures, settings)
    notes = [*faults, *doubts, *dict.fromkeys(str(warning.message) for warning in caught)]
    has_warned = any(warning.category is SamplingWarning for warning in caught)
    return Entry(mcmc, notes, elements(draws), figures, bool(faults), has_warned or bool(doubts))


def _figures(
    mcmc: MCMC, draws: Mapping[str, Tensor], seconds: float, evaluations: int
) -> dict[str, float]:
    reports, ess = [report or {} for report in mcmc._diagnostics], smallest_ess(draws)
    if isinstance(mcmc.kernel, Kernel):
        evaluations = sum(report["sample stats"]["n_steps"].sum() for report in reports)
    return {
        "seconds": seconds,
        "ess": ess,
        "ess_per_second": ess / seconds,
        "ess_per_evaluation": ess / (float(evaluations) or math.nan),
        "r_hat": largest_r_hat(draws),
        "acceptance": np.mean([report.get("acceptance rate", math.nan) for report in reports]),
        "divergences": sum(len(report.get("divergences", ())) for report in reports),
    }


def _doubts(figures: Mapping[str, float], settings: Settings) -> list[str]:
    """What our kernels would have warned of by themselves."""
    doubts = []
    if figures["r_hat"] > _LARGEST_R_HAT:
        doubts.append(
            "Its chains have not converged. Draw more, or look in plot_traces for several modes, "
            "such as swapped labels."
        )
    share = figures["divergences"] / (settings.num_samples * settings.num_chains)
    if share > _TOLERATED_DIVERGENCES:
        doubts.append(
            f"{share:.1%} of its transitions diverged, so it may miss a narrow part of the "
            "posterior. Raise its target_accept_prob, or reparameterise."
        )
    return doubts


def _on_one_core(kernel: Any, settings: Settings, hook: _Counter) -> MCMC:
    if isinstance(kernel, Kernel):
        return MCMC(kernel, **settings._asdict(), num_threads=1)
    # Told of several chains, Pyro would use processes if there are cores for them.
    mcmc = MCMC(kernel, **settings._replace(num_chains=1)._asdict(), hook_fn=hook)
    mcmc.num_chains = mcmc.sampler.num_chains = settings.num_chains
    mcmc._diagnostics = [{}] * settings.num_chains
    return mcmc


class _Counter:
    """A hook that counts how often one of Pyro's kernels calls its potential after warm-up."""

    total = _in_step = 0

    def __call__(self, kernel: Any, params: Any, stage: str, step: int) -> None:
        if getattr(kernel, "potential_fn", None) not in (None, self._counted):
            self._potential, kernel.potential_fn = kernel.potential_fn, self._counted
        self.total += self._in_step if stage.startswith("Sample") else 0
        self._in_step = 0

    def _counted(self, params: Any) -> Any:
        self._in_step += 1
        return self._potential(params)
