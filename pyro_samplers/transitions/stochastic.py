"""Langevin dynamics on gradients that are estimated from minibatches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Metric
from .state import ONE, ZERO, State, Stats, select


class GradientEstimate(NamedTuple):
    """An unbiased estimate of the density and its gradient, from rows drawn with replacement.

    With an anchor a, the gradient is ∇log p(a) + g(x) - g(a) for one minibatch's g, so its noise
    depends on the distance from a and not on the size of the data (Baker, Fearnhead, Fox and
    Nemeth, arXiv:1706.05439).
    """

    on_rows: Callable[..., State]  #: takes a position, and the rows of each plate
    plates: tuple[tuple[str, int, int], ...]  #: each one's name, size and batch size
    anchor: State | None  #: on the whole data

    @property
    def share_of_data(self) -> float:
        return math.prod(batch_size / size for _, size, batch_size in self.plates)

    def __call__(self, position: Tensor) -> State:
        rows = [torch.randint(size, (n,), device=position.device) for _, size, n in self.plates]
        here, anchor = self.on_rows(position, *rows), self.anchor
        if anchor is None:
            return here
        there = self.on_rows(anchor.position, *rows)
        tilt = anchor.gradient - there.gradient
        shift = anchor.log_density - there.log_density + (tilt * (position - anchor.position)).sum()
        return here._replace(log_density=here.log_density + shift, gradient=here.gradient + tilt)


class StochasticLangevin(NamedTuple):
    """Move to x' = x + h Σ g + √(2h Σ) ξ, where g is an estimate of ∇log p(x).

    Only a step to zero density is refused.
    """

    estimate: GradientEstimate
    metric: Metric
    step_size: Tensor
    schedule: Callable[[Tensor], Tensor] | None
    energy_error: Tensor  #: for each whitened coordinate, the sum of h g² / 2 since warm-up
    steps: Tensor = ZERO  #: since warm-up
    is_warm: Tensor = ZERO

    def step(self, state: State) -> tuple[StochasticLangevin, State, Stats]:
        h = self.step_size if self.schedule is None else self.step_size * self.schedule(self.steps)
        force = self.metric.whiten_gradient(state.gradient)
        move = h * force + (2 * h).sqrt() * torch.randn_like(force)
        end = self.estimate(state.position + self.metric.colour(move))
        possible = (end.log_density.abs() < math.inf) & (h > 0)
        energy_error = self.energy_error + self.is_warm * h / 2 * force.square()
        moved = self._replace(energy_error=energy_error, steps=self.steps + self.is_warm)
        stats = Stats(ONE, possible.double(), ONE, (~possible).double())
        return moved, select(possible, end, state), stats

    def frozen(self) -> StochasticLangevin:
        return self._replace(energy_error=torch.zeros_like(self.energy_error), is_warm=ONE)

    @property
    def excess_variance(self) -> float:
        """The largest share by which the step and the noise widen a Gaussian's variance."""
        return float(self.energy_error.max() / self.steps.clamp(min=1))
