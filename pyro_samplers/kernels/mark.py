"""A chain between two draws: all that it needs to go on."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..diagnostics.history import History
from ..transitions import State
from .run import ChainRun


class Mark(NamedTuple):
    """It stays as it is while the chain moves on."""

    transition: Any
    state: State
    thinning: int
    autocorrelation_time: float
    random_state: Any
    history: History
    strays: list[np.ndarray]

    @staticmethod
    def of(run: ChainRun) -> Mark:
        chain, time = run.chain, run.warmup.autocorrelation_time
        return Mark(
            chain.transition,
            chain.state,
            chain.thinning,
            time,
            chain.random_state,
            run.history.copy(),
            run.warmup.strays,
        )

    def restore(self, run: ChainRun) -> None:
        chain = run.chain
        chain.transition, chain.state, chain.thinning = self.transition, self.state, self.thinning
        chain.random_state = self.random_state
        run.warmup.autocorrelation_time = self.autocorrelation_time
        run.warmup.strays = self.strays
        run.history = self.history.copy()
