"""One chain's life: its start, its warm-up, its draws and its report."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from ..chains.chain import Chain, Trace
from ..chains.problem import Problem, first_finite
from ..chains.verification import spaced
from ..diagnostics.history import History
from ..diagnostics.mixing import mixing_concerns
from ..diagnostics.rounding import rounding_concerns
from ..diagnostics.stalls import stall_concerns
from ..target import PYRO_LOCK
from ..transitions import Stats, adapt, responds
from ..transitions.langevin import KineticLangevin
from ..transitions.mala import MALA
from ..transitions.state import parts_of
from ..transitions.tempering import Ladder
from .blocks import own_part
from .plan import Params, Plan
from .strays import stray_concerns
from .traps import trap_concerns


class ChainRun:
    """Only its construction uses torch's generator, so the rest may happen on any thread."""

    def __init__(self, plan: Plan, initial_params: Params | None, warmup_steps: int) -> None:
        self.plan = plan
        with PYRO_LOCK:  # a chain on another thread may be about to borrow the generator
            seed = int(torch.randint(2**62, ()))
        self.chain = Chain(plan.problem, plan.transition, plan.start(initial_params), seed)
        self.history = History(plan.target.unconstrained)
        self.warmup = plan.kernel.warm_up_of(plan, self.chain, warmup_steps)

    @property
    def own_part(self) -> Any:
        """What the kernel built, without the sweeps around it; or None."""
        return own_part(self.chain.transition, self.plan.kernel, bool(self.plan.target.discrete))

    def warm_up(self) -> None:
        chain, thinning = self.chain, self.plan.kernel.thinning
        if self.warmup.steps:
            self.warmup.run(thinning)
        else:
            chain.thinning = thinning or 1
        chain.transition = adapt(chain.transition, "frozen")
        self.warmup.check_arithmetic()

    def draw(self, count: int) -> np.ndarray:
        """Values on the sites' own scale, a draw in each row."""
        return self.record(self.chain.run(count))

    def record(self, trace: Trace) -> np.ndarray:
        self.plan.kernel.check(self.chain.transition)
        self.history.add(trace)
        return trace.states.values

    def move_to(self, values: Tensor) -> None:
        target = self.plan.target
        self.chain.state = first_finite(target, self.plan.density, [target.unconstrain(values)])

    def report(self, count: int) -> dict[str, Any]:
        """The diagnostics of the first ``count`` draws, as plain numbers and arrays."""
        return history_report(self.history, count, self.figures(self.chain.transition))

    def figures(self, transition: Any) -> dict[str, Any]:
        """The diagnostics that are not in the history."""
        plan, kernel = self.plan, self.plan.kernel
        figures = {
            "transitions per draw": self.chain.thinning,
            "back end": plan.backend,
            "vectorised": plan.is_vectorised,
        }
        own = own_part(transition, kernel, bool(plan.target.discrete))
        if own and (step_size := kernel.step_size_of(own)) is not None:
            figures["step size"] = step_size
        return figures | kernel.diagnostics_of(transition)


def history_report(history: History, count: int, figures: dict[str, Any]) -> dict[str, Any]:
    log_density, stats = history.statistics(count)
    sums: Any = stats
    per_draw = {
        "lp": log_density.copy(),  # a view would keep all the statistics a second time
        "acceptance_rate": sums.acceptance / sums.tests,
        "diverging": sums.divergences > 0,
        "n_steps": sums.evaluations.astype(np.int64),
    }
    report = {
        "divergences": np.flatnonzero(sums.divergences).tolist(),
        "acceptance rate": float(sums.acceptance.sum() / max(sums.tests.sum(), 1)),
        "sample stats": per_draw,
    }
    if "step size" in figures:
        per_draw["step_size"] = np.full(len(log_density), figures["step size"])
    for name, column in ("energy", sums.energy), ("tree_depth", sums.depth.astype(np.int64)):
        if column.any() and column.all():  # 0 marks a draw that has none
            per_draw[name] = column.copy()
    if sums.resamplings.any():
        report["weight ESS"] = float(sums.weight_ess.sum() / sums.resamplings.sum())
        per_draw["weight_ess"] = sums.weight_ess / np.maximum(sums.resamplings, 1)
    return report | figures


def verify(problem: Problem, histories: Sequence[History]) -> None:
    """Hold native code to torch over what some chains have drawn, or raise ``CompilerFault``."""
    if problem.native and (drawn := [x for x in histories if x.kept(x.count)]):
        draws = np.concatenate([spaced(x.positions(x.count)) for x in drawn])
        problem.verify(draws, sum(float(x.statistics(x.count)[1].evaluations.sum()) for x in drawn))


def concerns(runs: Sequence[ChainRun], count: int) -> list[str]:
    """What to warn of, given the first ``count`` draws of each chain."""
    plan, transition = runs[0].plan, runs[0].chain.transition
    kernel, histories = plan.kernel, [run.history for run in runs]
    # Advice names no kernel that is in use already, or that the model rules out.
    uses_gradient = kernel.needs_gradient or any(parts_of(transition, KineticLangevin | MALA))
    may_use_langevin = bool(plan.with_gradient) and not uses_gradient
    finds_modes = isinstance(transition, Ladder) or responds(plan.transition, "trained")
    for_modes = "more warmup_steps" if finds_modes else "Tempered"
    found = mixing_concerns(histories, count, plan.target.discrete, for_modes)
    found = found or trap_concerns(runs, count) or stray_concerns(runs, count, for_modes)
    statistics = [run.history.statistics(count)[1] for run in runs]
    found = found or stall_concerns(statistics, may_use_langevin)
    found += rounding_concerns(plan.target, histories, count)
    totals = Stats(*np.sum(statistics, axis=(0, 2)))
    capped = any(run.warmup.autocorrelation_time > 2 * run.chain.thinning for run in runs)
    if kernel.thinning is None and capped:
        found.append(
            "Thinning reached its cap, so the draws are correlated. Give a larger thinning, or "
            + ("use Langevin." if may_use_langevin else "reparameterise.")
        )
    return found + kernel.concerns([run.own_part for run in runs], totals)


def one_blas_thread() -> AbstractContextManager[Any]:
    """A chain's products are small, and chains already have a core each."""
    return _thread_pools().limit(limits=1, user_api="blas")


_thread_pools = cache(ThreadpoolController)
