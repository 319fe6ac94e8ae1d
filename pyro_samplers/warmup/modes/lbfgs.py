"""L-BFGS (Nocedal, Math. Comp. 35, 1980) as a pure function, so that it runs natively."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...compiler import repeat
from ...geometry import Metric
from ...transitions import Density, State
from ...transitions.state import ONE, select
from ..differences import Differenced

_MEMORY = 4
_LEAST_GAIN = 0.02  # in log density


class _Iterate(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor  # whitened, as the steps are
    scale: Tensor  # the inverse curvature along the last step
    history: tuple[tuple[Tensor, Tensor, Tensor], ...]  # s, y and 1 / sᵀy


def maximise(
    density: Density,
    metric: Metric,
    start: Tensor,
    evaluations: Tensor,
    is_free: Tensor,
    least_gain: float = _LEAST_GAIN,
) -> tuple[Tensor, Tensor, Tensor]:
    """Ascend in the free coordinates, until little is left to gain or the evaluations are spent.

    Returns the position, its log density, and the squared length of its whitened gradient.
    Steps are held to a radius that grows with success, as one wild step can land on a far plateau.
    """

    def evaluate(position: Tensor, floor: Tensor) -> State:
        """Differences are costly, and of no use at a point that will be rejected."""
        return density(position, floor) if isinstance(density, Differenced) else density(position)

    def attempt(carry: tuple[_Iterate, Tensor, Tensor]) -> tuple[_Iterate, Tensor, Tensor]:
        here, radius, _ = carry
        direction = _direction(here)
        shift = metric.colour(direction) * is_free
        length = shift.square().sum().sqrt()
        share = (radius / length).clamp(max=1)
        step, state = share * direction, evaluate(here.position + share * shift, here.log_density)
        gradient = metric.whiten_gradient(state.gradient * is_free)
        change, better = here.gradient - gradient, state.log_density > here.log_density
        product = (step * change).sum()
        curved = product > 0
        pair = step, change, torch.where(curved, 1 / product, 0.0)
        scale = torch.where(curved, product / change.square().sum(), 4 * here.scale)
        there = _Iterate(
            state.position, state.log_density, gradient, scale, (pair, *here.history[:-1])
        )
        gain_ahead = gradient.square().sum() * torch.where(better, 1.0, 0.0)
        expected_gain = (step * here.gradient).sum() + gain_ahead
        radius = torch.where(better, radius.maximum(2 * share * length), share * length / 4)
        return select(better, there, here), radius, expected_gain

    state = evaluate(start, torch.where(evaluations > 0, -math.inf, math.inf))
    gradient = metric.whiten_gradient(state.gradient * is_free)
    unset = torch.zeros_like(gradient), torch.zeros_like(gradient), torch.zeros_like(ONE)
    history = (unset,) * _MEMORY
    first = _Iterate(start, state.log_density, gradient, ONE, history)
    passes = evaluations * (state.log_density > -math.inf)
    best, _, _ = repeat(passes, attempt, (first, ONE, ONE), lambda c: ~(c[2] > least_gain))
    return best.position, best.log_density, best.gradient.square().sum()


def _direction(iterate: _Iterate) -> Tensor:
    direction, weights = iterate.gradient, []
    for step, change, inverse in iterate.history:
        weights.append(inverse * (step * direction).sum())
        direction = direction - weights[-1] * change
    direction = iterate.scale * direction
    for step, change, inverse in reversed(iterate.history):
        direction = direction + (weights.pop() - inverse * (change * direction).sum()) * step
    return direction
