"""Bijections for distributions that can pile their mass closer to an edge than floats resolve.

Beta(0.1, 0.1) has a tenth of its mass within float32's rounding of 1. The model sees the nearest
float there, so its log density has c log(x) at the wrong x. Each Jacobian here makes up the
difference, from the exact log(x) that the unconstrained value gives.
"""

import math

import torch
from torch import Tensor
from torch.distributions import Beta
from torch.nn.functional import logsigmoid, pad

from .bijections import Above, Between, CheckedByRoundTrip


class GammaEdge(Above):
    def __init__(self, concentration: Tensor) -> None:
        super().__init__(0)
        self.concentration = concentration

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        seen = _above_underflow(free)
        return seen.exp(), free + (self.concentration - 1) * (free - seen)


class BetaEdges(Between):
    def __init__(self, fn: Beta) -> None:
        super().__init__(0, 1)
        self.fn = fn

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value, log_slope = super().forward(free)
        log_value = logsigmoid(free)
        near_zero = (self.fn.concentration1 - 1) * (log_value - value.log())
        near_one = (self.fn.concentration0 - 1) * (log_value - free - (1 - value).log())
        return value, log_slope + near_zero + near_one


class DirichletEdges(CheckedByRoundTrip):
    """Stick breaking, in logarithms."""

    def __init__(self, concentration: Tensor) -> None:
        self.concentration = concentration

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        log_odds = free - _log_sticks_left(free)
        log_share = logsigmoid(log_odds)
        log_value = pad(log_share, (0, 1)) + pad((log_share - log_odds).cumsum(-1), (1, 0))
        seen = _above_underflow(log_value)
        return seen.exp(), (log_value + (self.concentration - 1) * (log_value - seen)).sum(-1)

    def inverse(self, value: Tensor) -> Tensor:
        rest = value[..., 1:].flip(-1).cumsum(-1).flip(-1)
        return value[..., :-1].log() - rest.log() + _log_sticks_left(rest)

    def free_shape(self, shape: torch.Size) -> torch.Size:
        return shape[:-1] + (shape[-1] - 1,)


def _above_underflow(log_value: Tensor) -> Tensor:
    return log_value.clamp(min=math.log(torch.finfo(log_value.dtype).tiny))


def _log_sticks_left(like: Tensor) -> Tensor:
    return torch.arange(like.shape[-1], 0, -1, dtype=like.dtype, device=like.device).log()
