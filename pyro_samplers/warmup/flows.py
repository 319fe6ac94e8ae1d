"""Warm-up for a transition with a flow in it: find the modes, then draw and train in turn."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from ..chains.chain import Chain
from ..geometry import Fit, as_torch
from ..transitions import Block, Cycle, Density, Metropolis, StepSize, Transition, WalkMove, adapt
from ..transitions.modes import Mode, ModeJump
from .mixing import worst_autocorrelation_time
from .schedule import Means, WarmUp
from .search import ModeSearch

_ROUNDS = (1, 1, 2)  # the draws of each, as a multiple of the steps
_MOST_DRAWS, _MOST_UPDATES, _MOST_THINNING = 5000, 500, 16


class FlowWarmUp(WarmUp):
    """``starts`` are dispersed positions to climb from."""

    def __init__(self, chain: Chain, means: Means, starts: Tensor) -> None:
        super().__init__(chain, means)
        self.starts = starts.numpy(force=True)

    def _fitted(self, transition: Transition, fit: Fit) -> Transition:
        """Until the flow is good, a walk and jumps between modes help the chain along."""
        chain, own, modes = self.chain, self.means.own, []
        if fit.columns is None:  # discrete sites cannot climb
            search = ModeSearch(
                chain, self._round, self.means.with_gradient or own, self.steps, fit
            )
            search.look_widely(self.starts)
            fit, modes = search.home, search.modes
            chain.state = own(chain.state.position.new_tensor(fit.positions[-1]))
        chain.state = own(chain.state.position)
        cycle = Cycle((adapt(transition, "fitted", fit), *self._helpers(own, fit, modes)))
        count, seen = min(max(self.steps, 50), _MOST_DRAWS), []
        for multiple in _ROUNDS:
            chain.transition = cycle
            seen.append(self._thinned_round(multiple * count))
            updates = min(multiple * count // 8, _MOST_UPDATES)
            lesson = np.concatenate(seen), updates, chain.stream.generator
            cycle = adapt(chain.transition, "trained", *lesson)
        return cycle.parts[0]

    def _helpers(self, density: Density, fit: Fit, modes: list[Mode]) -> list[Transition]:
        position, size = self.chain.state.position, fit.positions.shape[1]
        columns = range(size) if fit.columns is None else fit.columns.tolist()
        spans = {str(column): slice(column, column + 1) for column in columns}
        metric, epsilon = as_torch(fit.metric, position.device), StepSize.seeking(size**-0.5, 0.3)
        walk = Metropolis(density, WalkMove(Block.of(spans, spans), metric, epsilon, None, True))
        if len(modes) < 2:
            return [walk]
        return [walk, Metropolis(density, ModeJump.among(modes, position))]

    def _thinned_round(self, count: int) -> np.ndarray:
        chain = self.chain
        chain.thinning, is_discrete = 1, chain.problem.target.is_discrete.numpy(force=True)
        time = worst_autocorrelation_time(self._round(count // 2).states.position, is_discrete)
        chain.thinning = min(math.ceil(time / 2), _MOST_THINNING)
        return self._round(count).states.position
