"""The protocol of an adaptation, and the loop that runs a schedule of stages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from ..chains.history import Trace
from ..chains.runner import Runner
from ..chains.state import ChainState
from ..chains.verification import spaced
from .constants import CELLS_SHOWN_PER_WINDOW, VALUES_KEPT


class Adaptation(Protocol):
    """An immutable value that learns from one window of draws after another."""

    @property
    def window(self) -> int:
        """The draws that it wants next. It is 0 before ``init`` and once it has finished."""

    def init(self, chain: ChainState) -> tuple[Adaptation, ChainState]:
        """Prepare the chain for the first window."""

    def update(self, chain: ChainState, trace: Trace) -> tuple[Adaptation, ChainState]:
        """Learn from a window, and prepare the chain for the next if there is to be one."""

    def final(self, chain: ChainState) -> ChainState:
        """Leave the result in the chain."""


Stage = Adaptation | Callable[[Runner, ChainState], ChainState]


@np.errstate(all="ignore")  # early windows may overflow, and their fits are then passed over
def advance_schedule(runner: Runner, chain: ChainState) -> ChainState:
    """Run one window of the chain's first stage, or the whole stage if that is a function."""
    stage, *rest = chain.warmup.schedule
    chain = chain.noting(schedule=tuple(rest))
    if callable(stage):
        return stage(runner, chain)
    if not stage.window:
        stage, chain = stage.init(chain)
    stage, chain = stage.update(*run_window(runner, chain, stage.window))
    return chain.noting(schedule=(stage, *rest)) if stage.window else stage.final(chain)


def run_stages(runner: Runner, chain: ChainState, *stages: Stage) -> ChainState:
    """Run some stages to their end, in the middle of whatever the chain's own schedule is."""
    later, chain = chain.warmup.schedule, chain.noting(schedule=stages)
    while chain.warmup.schedule:
        chain = advance_schedule(runner, chain)
    return chain.noting(schedule=later)


def run_window(runner: Runner, chain: ChainState, count: int) -> tuple[ChainState, Trace]:
    """Make ``count`` draws that belong to warm-up."""
    chain, trace = runner.run(chain, count)
    values = trace.states.values
    shown = values[:: values.size // CELLS_SHOWN_PER_WINDOW + 1].copy()
    chain = chain.noting(
        draws_made=chain.warmup.draws_made + count,
        evaluations=chain.warmup.evaluations + trace.stats.evaluations.sum(),
        transition_cost=trace.stats.evaluations.mean() / chain.thinning,
        last_positions=spaced(trace.states.position),
        last_values=spaced(shown, VALUES_KEPT),
        values=(*chain.warmup.values, shown),
    )
    return chain, trace
