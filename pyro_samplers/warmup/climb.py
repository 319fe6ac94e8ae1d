"""L-BFGS (Nocedal, Math. Comp. 35, 1980) as a pure function, so that it runs natively."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler import repeat, scan
from ..geometry import Metric
from ..transitions import Density, State, scalar
from ..transitions.state import ONE, ZERO, select
from .differences import Differenced

_MEMORY = 4
_LEAST_GAIN = 0.02  # in log density


class _Climber(NamedTuple):
    position: Tensor
    height: Tensor
    slope: Tensor  # whitened, as the moves are
    reach: Tensor  # the inverse curvature along the last move
    history: tuple[tuple[Tensor, Tensor, Tensor], ...]  # move, fall in slope, 1 / their product


def climb_each(
    density: Density, metric: Metric, starts: Tensor, evaluations: Tensor
) -> tuple[Tensor, Tensor]:
    """The position and log density that each start reaches."""
    rows = torch.arange(len(starts), dtype=torch.float64, device=starts.device)

    def climb_one(row: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        start = (rows == row).double() @ starts
        return row + 1, _climb(density, metric, start, evaluations)

    return scan(scalar(len(starts)), len(starts), climb_one, ZERO)[1]


def _climb(
    density: Density, metric: Metric, start: Tensor, evaluations: Tensor
) -> tuple[Tensor, Tensor]:
    """Go uphill, until little is left to gain or the evaluations are spent.

    Moves are held to a radius that grows with success, as one wild move can land on a far plateau.
    """

    def evaluate(position: Tensor, floor: Tensor) -> State:
        """Differences are costly, and of no use at a point that will not be climbed from."""
        return density(position, floor) if isinstance(density, Differenced) else density(position)

    def attempt(carry: tuple[_Climber, Tensor, Tensor]) -> tuple[_Climber, Tensor, Tensor]:
        here, radius, _ = carry
        direction = _direction(here)
        shift = metric.colour(direction)
        length = shift.square().sum().sqrt()
        share = (radius / length).clamp(max=1)
        move, state = share * direction, evaluate(here.position + share * shift, here.height)
        slope = metric.whiten_gradient(state.gradient)
        fall, better = here.slope - slope, state.log_density > here.height
        product = (move * fall).sum()
        curved = product > 0
        pair = move, fall, torch.where(curved, 1 / product, 0.0)
        reach = torch.where(curved, product / fall.square().sum(), 4 * here.reach)
        there = _Climber(
            state.position, state.log_density, slope, reach, (pair, *here.history[:-1])
        )
        promise = (move * here.slope).sum() + slope.square().sum() * torch.where(better, 1.0, 0.0)
        radius = torch.where(better, radius.maximum(2 * share * length), share * length / 4)
        return select(better, there, here), radius, promise

    state = evaluate(start, torch.where(evaluations > 0, -math.inf, math.inf))
    slope = metric.whiten_gradient(state.gradient)
    history = ((torch.zeros_like(slope), torch.zeros_like(slope), torch.zeros_like(ONE)),) * _MEMORY
    first = _Climber(start, state.log_density, slope, ONE, history)
    passes = evaluations * (state.log_density > -math.inf)
    top, _, _ = repeat(passes, attempt, (first, ONE, ONE), until=lambda c: ~(c[2] > _LEAST_GAIN))
    return top.position, top.height


def _direction(climber: _Climber) -> Tensor:
    direction, weights = climber.slope, []
    for move, fall, inverse in climber.history:
        weights.append(inverse * (move * direction).sum())
        direction = direction - weights[-1] * fall
    direction = climber.reach * direction
    for move, fall, inverse in reversed(climber.history):
        direction = direction + (weights.pop() - inverse * (fall * direction).sum()) * move
    return direction
