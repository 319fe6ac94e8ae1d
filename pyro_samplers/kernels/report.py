"""A chain's entry in ``mcmc.diagnostics()``, as plain numbers and arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..chains.history import History
from ..chains.state import ChainState
from .blocks import own_part
from .drivers import INTEGER_SITES
from .sampler import Sampler


def tuning_report(sampler: Sampler, chain: ChainState, is_vectorised: bool) -> dict[str, Any]:
    """What set-up and warm-up chose, and the kernel's own figures."""
    kernel, plan, _ = sampler
    figures = {
        "transitions per draw": chain.thinning,
        "back end": plan.backend,
        "vectorised": is_vectorised,
    }
    if plan.target.enumeration or plan.target.enumeration_fault:
        fault = plan.target.enumeration_fault
        figures["enumeration"] = f"sampled: {fault}" if fault else "summed out"
    lattices = plan.target.drawn_discrete
    if integers := [name for name in lattices if not lattices[name].dtype.is_floating_point]:
        figures[INTEGER_SITES] = integers
    own = own_part(chain.transition, kernel, bool(plan.target.discrete))
    if own and (step_size := kernel.step_size_of(own)) is not None:
        figures["step size"] = step_size
    return figures | kernel.diagnostics_of(chain.transition)


def history_report(history: History, count: int, figures: dict[str, Any]) -> dict[str, Any]:
    """The statistics of the first ``count`` draws, with the figures of ``tuning_report``."""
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
