"""Exploring the continuous coordinates of a model that also has discrete ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..chains.chain import Chain, Trace
from ..geometry import Fit, Metric
from ..transitions import Block, Conditional, Density, State, Stats, Transition, Within, adapt
from .explore import NEGLIGIBLE_LOG_MASS, Explorer

_RIVALS_SCOUTED = 2


class Alternating(NamedTuple):
    sweeps: Transition
    within: Within

    def step(self, state: State) -> tuple[Alternating, State, Stats]:
        sweeps, state, swept = self.sweeps.step(state._replace(gradient=state.position[:0]))
        within, state, stats = self.within.step_with_gradient(state)
        return Alternating(sweeps, within), state, swept.plus(stats)


class AlternatingExplorer(Explorer):
    """Sweeps the discrete coordinates before each move of the continuous ``block``."""

    def __init__(
        self,
        chain: Chain,
        run: Callable[[int], Trace],
        density: Density,
        sweeps: Transition,
        block: Block,
    ) -> None:
        super().__init__(chain, run, density)
        self._conditional = Conditional(density, block, chain.state.position)
        self.density: Any = self._conditional
        self.size = len(block.columns)
        chain.transition = Alternating(sweeps, Within(self._conditional, None))

    @property
    def mover(self) -> Any:
        return self._alternating.within.inner

    @mover.setter
    def mover(self, mover: Any) -> None:
        sweeps = adapt(self._alternating.sweeps, "tuned", None)
        self.chain.transition = Alternating(sweeps, Within(self._conditional, mover))

    def challenge(self, fit: Fit, starts: Tensor, budget: int) -> Fit:
        """Scout from rival starts, since climbing with the discrete values fixed leads home."""
        for rival in starts[:_RIVALS_SCOUTED]:
            start = self._state_at(self._conditional.block.take(rival))
            if start.log_density > -math.inf:
                # One standard deviation is about three standard errors of a scout's mass.
                margin = NEGLIGIBLE_LOG_MASS + self.size / 4 + fit.log_densities.std()
                fit = self._contest(fit, start, budget, margin)
        return fit

    def _round(self, count: int, metric: Metric, mixed: bool, thinning: int = 1) -> Fit:
        """Adds the discrete values' entropy, without which a mixture seems best left empty."""
        fit = super()._round(count, metric, mixed, thinning)
        if mixed:  # only scouts are compared
            return fit
        is_discrete = self.chain.problem.target.is_discrete.numpy(force=True)
        entropy = _entropy(self._fitted_positions[:, is_discrete])
        return fit._replace(log_densities=fit.log_densities + entropy)

    @property
    def _alternating(self) -> Any:
        return self.chain.transition

    def _state_at(self, part: Tensor) -> State:
        position = self._conditional.block.put(self.chain.state.position, part)
        return self._conditional.density(position)

    def _move_to(self, state: State) -> None:
        gradient = state.gradient if self.has_gradient else torch.zeros_like(state.position)
        self.chain.state = state._replace(gradient=self._conditional.block.take(gradient))

    def _coordinates(self, positions: np.ndarray) -> np.ndarray:
        self._fitted_positions = positions
        return positions[:, self._conditional.block.columns]


def _entropy(draws: np.ndarray) -> float:
    """Of each column's values, summed."""
    ordered = np.sort(draws.T)
    firsts = np.flatnonzero(np.diff(ordered, prepend=-math.inf))
    shares = np.diff(firsts, append=ordered.size) / len(draws)
    return -float(shares @ np.log(shares))
