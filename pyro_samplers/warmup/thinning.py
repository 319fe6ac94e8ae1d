"""Tunes a kernel's own transition, and finds how many of them make a draw worth about one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..chains.history import Trace
from ..chains.runner import Runner
from ..chains.state import ChainState
from ..transitions import hooks
from ..transitions.state import parts_of
from .constants import MAX_THINNING, MEASURABLE_TIME, MOST_EVALUATIONS_PER_DRAW
from .mixing import worst_autocorrelation_time


class FinalWindows(NamedTuple):
    """Windows of the kernel's own transition, thinned until its autocorrelation can be measured."""

    length: int
    most_thinning: int
    is_discrete: np.ndarray
    window: int = 0
    is_pilot: bool = False  #: whether the window only gives the transition something to tune on
    time: float = 0.0  #: the worst autocorrelation time, in transitions

    def init(self, chain: ChainState) -> tuple[FinalWindows, ChainState]:
        is_pilot = any(parts_of(chain.transition, hooks.Tunable))
        window = self.length // 2 + 1 if is_pilot else self.length
        return self._replace(window=window, is_pilot=is_pilot), chain._replace(thinning=1)

    def update(self, chain: ChainState, trace: Trace) -> tuple[FinalWindows, ChainState]:
        most = self.most_thinning
        if not self.is_pilot:
            most = min(most, _affordable_thinning(chain))
            in_draws = worst_autocorrelation_time(trace.states.position, self.is_discrete)
            time = chain.thinning * in_draws
            if time <= MEASURABLE_TIME * chain.thinning or time > MEASURABLE_TIME * most:
                return self._replace(window=0, time=time), chain
            chain = chain._replace(thinning=min(math.ceil(time / 2), most))
        chain = chain._replace(transition=hooks.tuned(chain.transition, trace))
        return self._replace(window=self.length, most_thinning=most, is_pilot=False), chain

    def final(self, chain: ChainState) -> ChainState:
        return chain.noting(autocorrelation_time=self.time)


def choose_thinning(runner: Runner, chain: ChainState, uses_gradient: bool) -> ChainState:
    """Thin by the autocorrelation time, with a margin for rare, long stays in the tails.

    Warm-up is too short to see those. They are likelier the slower the chain, and where no gradient
    leads back from a tail.
    """
    time = chain.warmup.autocorrelation_time
    margin = min(max(time / 2, 1.0), 1.5) * (1 if uses_gradient else 1.8)
    return chain._replace(
        thinning=min(math.ceil(time * margin - 0.25), _affordable_thinning(chain))
    )


def _affordable_thinning(chain: ChainState) -> int:
    """Long trajectories lower the cap, or a hopeless chain would run for hours."""
    affordable = MOST_EVALUATIONS_PER_DRAW / max(chain.warmup.transition_cost, 1)
    return min(math.ceil(affordable), MAX_THINNING)
