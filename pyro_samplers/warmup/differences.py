"""Gradients by finite differences, so that one warm-up serves models with and without them."""

from __future__ import annotations

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..compiler import repeat, scan, when
from ..geometry import Fit, Metric, as_torch
from ..transitions import Block, Density, Metropolis, State, Stats, StepSize, WalkMove, scalar
from ..transitions.state import ZERO, advance


class Differenced(NamedTuple):
    """A density with a forward difference along each of the metric's axes."""

    density: Density
    metric: Metric
    step: Tensor

    def __call__(self, position: Tensor, floor: Tensor | float = -math.inf) -> State:
        """The gradient is left at zero unless the log density is above ``floor``."""
        state = self.density(position)._replace(gradient=torch.zeros_like(position))
        return when(state.log_density > floor, self.add_gradient, state)

    def add_gradient(self, state: State) -> State:
        size = len(state.position)
        axes = torch.arange(size, dtype=torch.float64, device=state.position.device)

        def probe(axis: Tensor) -> tuple[Tensor, Tensor]:
            shift = self.metric.colour((axes == axis) * self.step)
            return axis + 1, self.density(state.position + shift).log_density

        _, ahead = scan(scalar(size), size, probe, ZERO)
        slopes = (ahead - state.log_density) / self.step + self.step / 2  # curvature is about 1
        slopes = torch.where(slopes.isfinite(), slopes, 0.0)
        return state._replace(gradient=self.metric.colour_gradient(slopes))


class ProbingWalk(NamedTuple):
    """Some random-walk moves, then a gradient for the fit. The moves never rely on it."""

    density: Density
    metric: Metric
    epsilon: StepSize
    moves: Tensor

    def step(self, state: State) -> tuple[ProbingWalk, State, Stats]:
        size = len(state.position)
        move = WalkMove(Block(((0, size),)), self.metric, self.epsilon, df=None, learns=True)
        start = Metropolis(self.density, move), state._replace(gradient=state.position[:0]), Stats()
        walk, state, stats = repeat(self.moves, advance, start)
        epsilon = cast(WalkMove, walk.move).epsilon
        # A step this long smooths over rounding, a solver's noise and small jumps.
        state = Differenced(self.density, self.metric, epsilon.value / 5).add_gradient(state)
        return self._replace(epsilon=epsilon), state, stats

    def fitted(self, fit: Fit) -> ProbingWalk:
        metric = as_torch(fit.metric, self.metric[0].device)
        return self._replace(metric=metric, epsilon=self.epsilon.restarted(fit.step, reversals=3))
