"""Tunes a kernel's own transition, and finds how many of them make a draw worth about one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..chains.history import Trace
from ..chains.runner import Runner
from ..chains.state import ChainState
from ..chains.verification import spaced
from ..transitions import State, hooks
from ..transitions.state import parts_of
from .constants import DEAR_TIME, FULL_WINDOW, MEASURABLE_TIME
from .cost import affordable_thinning, draws_to_learn_from, is_over_budget, spare_thinning
from .mixing import slowest_site_time


class FinalWindows(NamedTuple):
    """Windows of the kernel's own transition, thinned until its autocorrelation can be measured."""

    length: int
    most_thinning: int
    is_discrete: np.ndarray
    uses_gradient: bool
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
            most = min(most, affordable := affordable_thinning(chain, self.uses_gradient))
            in_draws = slowest_site_time(
                trace.states.position, chain.history.sites, self.is_discrete
            )
            time = chain.thinning * in_draws
            if chain.thinning == 1:
                chain = chain.noting(delivered_cost=time * chain.warmup.transition_cost)
            measurable = MEASURABLE_TIME * min(max(self.length / FULL_WINDOW, 0.5), 1)
            needed = math.ceil(1.5 * time / measurable)
            # Such a chain gets all the thinning it can afford, whatever another window would show.
            is_too_slow = self.uses_gradient and needed >= affordable
            is_last = chain.thinning >= most or is_over_budget(chain, self.uses_gradient)
            if in_draws <= measurable or is_last or is_too_slow:
                count = draws_to_learn_from(len(chain.state.position))
                draws = State._make(spaced(field, count) for field in trace.states)
                return self._replace(window=0, time=time), chain.noting(draws=draws)
            chain = chain._replace(thinning=min(needed, most))
        chain = chain._replace(transition=hooks.tuned(chain.transition, trace))
        return self._replace(window=self.length, most_thinning=most, is_pilot=False), chain

    def final(self, chain: ChainState) -> ChainState:
        return chain.noting(autocorrelation_time=self.time)


def choose_thinning(runner: Runner, chain: ChainState, uses_gradient: bool) -> ChainState:
    """Thin by the autocorrelation time, with a margin for rare, long stays in the tails.

    Warm-up is too short to see those. They are likelier the slower the chain, and where no gradient
    leads back from a tail. Transitions that cost little beside warm-up get a wider margin, and
    dear ones with a gradient get none.
    """
    time = chain.warmup.autocorrelation_time
    margin = min(max(time / 2, 1.0), 1.5) * (1 if uses_gradient else 1.8)
    ample = round(3 * time - 2) + bool(chain.warmup.coordinates)  # which err most in the tails
    thinning = max(math.ceil(time * margin - 0.25), min(ample, spare_thinning(chain)))
    most = affordable_thinning(
        chain, uses_gradient, time / DEAR_TIME if uses_gradient else math.inf
    )
    return chain._replace(thinning=min(thinning, most))
