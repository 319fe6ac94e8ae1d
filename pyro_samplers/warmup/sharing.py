"""The sharing of learned coordinates, which are the dearest part of warm-up, within a run.

The first chain lends them. Every chain still finds the bulk and searches for modes on its own, and
none takes another's position, so R-hat compares chains from dispersed starts.
"""

from __future__ import annotations

import numpy as np

from ..chains.runner import Runner
from ..chains.state import ChainState
from .constants import FAR
from .windows import estimate_of


def may_borrow(runner: Runner, chain: ChainState) -> ChainState:
    """The stage that marks where a driver may call ``borrowing``. It does nothing itself."""
    return chain


def may_lend(runner: Runner, chain: ChainState) -> ChainState:
    """The stage that marks where a chain has learned its coordinates, if it needs any."""
    return chain


def is_at(chain: ChainState, *marks: object) -> bool:
    """Whether the chain's next stage is one of these."""
    return any(stage is mark for stage in chain.warmup.schedule[:1] for mark in marks)


def borrowing(chain: ChainState, lender: ChainState) -> ChainState:
    """The chain with the lender's coordinates and past its own learning, if they share a mode."""
    found, draws = lender.warmup, estimate_of(lender).positions
    offset = np.median(estimate_of(chain).positions, axis=0) - draws.mean(0)
    spread = np.maximum(draws.std(0), estimate_of(lender).metric.scale)
    if found.coordinates is None or (np.abs(offset) > FAR * spread).any():
        return chain
    schedule = chain.warmup.schedule
    return chain.noting(
        schedule=schedule[schedule.index(may_lend) :],
        fit=found.fit,
        coordinates=found.coordinates,
        autocorrelation_time=found.autocorrelation_time,
        transition_cost=found.transition_cost,
    )
