"""Notices an independent proposal that gives zero density to part of the posterior.

The chain then samples the rest, and looks healthy. So random steps are taken from its draws, to see
whether a Metropolis test would accept one that the proposal could never have made.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..chains.state import ChainState
from ..target import listed
from ..transitions import Composition, Metropolis, RandomScan, Resampling, State, acceptance_of
from ..transitions.independent import CustomProposal, IndependentMove
from .plan import Plan

_PROBES = 200
_TOLERATED_FLOW = 0.003  # the share of steps that would be accepted into the gap


def coverage_warnings(plan: Plan, chain: ChainState, count: int) -> list[str]:
    transition, draws = chain.transition, chain.history.positions(count)
    if not len(draws) or not _may_have_gaps(transition):
        return []
    starts = chain.state.position.new_tensor(np.random.default_rng(0).choice(draws, _PROBES))
    density, log_ratios, missed = plan.compiled.density, [], set()
    for start, there in zip(starts, map(density, stepped(starts)), strict=True):
        if there.log_density > -math.inf and (sites := _unreachable(transition, there)):
            log_ratios.append(float(there.log_density - density(start).log_density))
            missed |= sites
    if not has_gap(starts.new_tensor(log_ratios), _PROBES):
        return []
    return [
        f"The proposal for {listed(sorted(missed))} has zero density where the posterior has mass, "
        "so the draws are wrong. Widen its support, or add local moves: with Mixture in "
        "MetropolisHastings, or local_moves in SIR."
    ]


def stepped(draws: Tensor) -> Tensor:
    """Each of some shuffled draws, plus a multiple of the difference of two others."""
    return draws + (draws.roll(1, 0) - draws.roll(2, 0)) / math.sqrt(draws.shape[1])


def has_gap(log_ratios: Tensor, probes: int) -> bool:
    """Whether too many steps would be accepted, given the log ratios of those into the gap."""
    return float(acceptance_of(log_ratios).sum()) > _TOLERATED_FLOW * probes


def _may_have_gaps(transition: Any) -> bool:
    match transition:
        case RandomScan(parts):
            return all(map(_may_have_gaps, parts))
        case Composition(parts):
            return any(map(_may_have_gaps, parts))
        case Metropolis(move=IndependentMove(q)) | Resampling(move=IndependentMove(q)):
            return isinstance(q, CustomProposal)
    return False


def _unreachable(transition: Any, state: State) -> set[str]:
    """The sites that no part of the transition could give their values in ``state``."""
    if not _may_have_gaps(transition):
        return set()
    if isinstance(transition, RandomScan | Composition):
        parts = [_unreachable(part, state) for part in transition.parts]
        return set.intersection(*parts) if isinstance(transition, RandomScan) else set.union(*parts)
    move = transition.move
    return set() if move.log_density(state, state) > -math.inf else set(move.proposal.sites)
