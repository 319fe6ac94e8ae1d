"""Notices an independent proposal that gives zero density to part of the posterior.

The chain then samples the rest, and looks healthy. So random steps are taken from its draws, to see
whether a Metropolis test would accept one that the proposal could never have made.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..chains.history import History
from ..chains.state import ChainState
from ..target import listed
from ..transitions import Composition, Metropolis, RandomScan, Resampling, State
from ..transitions.independent import ForeignProposal
from .plan import Plan

_PROBES = 200
_TOLERATED_FLOW = 0.003  # the share of steps that would be accepted into the gap


def coverage_warnings(plan: Plan, chain: ChainState, count: int) -> list[str]:
    transition = chain.transition
    if not chain.history.kept(count) or not _may_have_gaps(transition):
        return []
    density, flow, missed = plan.compiled.density, 0.0, set()
    for start, end in zip(*_steps(chain.history, count), strict=True):
        there = density(chain.state.position.new_tensor(end))
        if there.log_density > -math.inf and (sites := _unreachable(transition, there)):
            here = density(there.position.new_tensor(start))
            flow += float((there.log_density - here.log_density).clamp(max=0).exp()) / _PROBES
            missed |= sites
    if flow <= _TOLERATED_FLOW:
        return []
    return [
        f"The proposal for {listed(sorted(missed))} has zero density where the posterior has mass, "
        "so the draws are wrong. Widen its support, or add local moves: with Mixture in "
        "MetropolisHastings, or local_moves in SIR."
    ]


def _steps(history: History, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws, and each plus a multiple of the difference of two others."""
    draws, random = history.positions(count), np.random.default_rng(0)
    starts, first, second = draws[random.integers(len(draws), size=(3, _PROBES))]
    return starts, starts + (first - second) / math.sqrt(starts.shape[1])


def _may_have_gaps(transition: Any) -> bool:
    if isinstance(transition, RandomScan):
        return all(map(_may_have_gaps, transition.parts))
    if isinstance(transition, Composition):
        return any(map(_may_have_gaps, transition.parts))
    return isinstance(transition, Metropolis | Resampling) and isinstance(
        getattr(transition.move, "proposal", None), ForeignProposal
    )


def _unreachable(transition: Any, state: State) -> set[str]:
    """The sites that no part of the transition could give their values in ``state``."""
    if not _may_have_gaps(transition):
        return set()
    if isinstance(transition, RandomScan | Composition):
        parts = [_unreachable(part, state) for part in transition.parts]
        return set.intersection(*parts) if isinstance(transition, RandomScan) else set.union(*parts)
    move = transition.move
    return set() if move.log_density(state, state) > -math.inf else set(move.proposal.sites)
