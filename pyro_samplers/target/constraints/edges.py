"""Bijections for distributions that can pile their mass closer to an edge than floats resolve.

Beta(0.1, 0.1) has a tenth of its mass within float32's rounding of 1. The model sees the nearest
float there, so its log density has c log(x) at the wrong x. Each Jacobian here makes up the
difference, from the exact log(x) that the unconstrained value gives.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Beta, Dirichlet, Gamma
from torch.nn.functional import logsigmoid, pad

from ...compiler import resolution
from .bijections import Above, Between, Bijection, CheckedByRoundTrip, fraction_of


class GammaEdge(Above):
    def __init__(self, concentration: Tensor | float) -> None:
        super().__init__(0)
        self.concentration = concentration

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        seen = _above_underflow(free)
        return seen.exp(), _made_up(self.concentration, free, seen)


class BetaEdges(Between):
    edge_rates = (0, 0)

    def __init__(self, fn: Beta) -> None:
        super().__init__(0, 1)
        self.fn = fn

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value, log_value = fraction_of(free), logsigmoid(free)
        near_zero = _made_up(self.fn.concentration1, log_value, value.log())
        near_one = _made_up(self.fn.concentration0, log_value - free, (1 - value).log())
        return value, near_zero + near_one

    def inverse(self, value: Tensor) -> Tensor:
        # A draw from the prior may have been rounded up to 1.
        return super().inverse(torch.where(value == 1, value - resolution(value.dtype), value))


class DirichletEdges(CheckedByRoundTrip):
    """The bijection of a Dirichlet site: stick breaking, in logarithms."""

    def __init__(self, concentration: Tensor | float) -> None:
        self.concentration = concentration

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        log_odds = free - log_sticks_left(free)
        log_share = logsigmoid(log_odds)
        log_value = pad(log_share, (0, 1)) + pad((log_share - log_odds).cumsum(-1), (1, 0))
        seen = _above_underflow(log_value)
        return seen.exp(), _made_up(self.concentration, log_value, seen).sum(-1)

    def inverse(self, value: Tensor) -> Tensor:
        rest = sums_to_the_end(value[..., 1:])
        return value[..., :-1].log() - rest.log() + log_sticks_left(rest)

    def free_shape(self, shape: torch.Size) -> torch.Size:
        return shape[:-1] + (shape[-1] - 1,)


class CorrelationEdges(CheckedByRoundTrip):
    """The bijection onto Cholesky factors of correlation matrices.

    Each row breaks a stick, in logarithms.

    LKJ's density reads only the diagonal, which so stays exact where a correlation rounds to 1.
    """

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        side = math.isqrt(2 * free.shape[-1]) + 1
        steps = torch.arange(side, device=free.device)
        places = (steps[:, None] * (steps[:, None] - 1) // 2 + steps).clamp(max=free.shape[-1] - 1)
        below = free[..., places].tril(-1)
        log_kept = math.log(2) + below + logsigmoid(-2 * below)  # log sech
        log_left = log_kept.cumsum(-1) - log_kept
        shares = below.tanh() + torch.eye(side, dtype=free.dtype, device=free.device)
        return shares * _above_underflow(log_left).exp(), (log_left + 2 * log_kept).tril(-1)

    def inverse(self, value: Tensor) -> Tensor:
        side = value.shape[-1]
        rows, columns = torch.tril_indices(side, side, -1, device=value.device)
        rest = sums_to_the_end(value.square()).sqrt()
        return (value[..., rows, columns] / rest[..., rows, columns + 1]).asinh()

    def free_shape(self, shape: torch.Size) -> torch.Size:
        return shape[:-2] + (shape[-1] * (shape[-1] - 1) // 2,)


def edges_of(fn: Any) -> Bijection | None:
    # Going by these leaves alone a subclass that has a density or a support of its own.
    kind = getattr(type(fn), "log_prob", None), getattr(type(fn), "support", None)
    if kind == (Gamma.log_prob, Gamma.support):
        return GammaEdge(fn.concentration)
    if kind == (Beta.log_prob, Beta.support):
        return BetaEdges(fn)
    if kind == (Dirichlet.log_prob, Dirichlet.support):
        return DirichletEdges(fn.concentration)
    return None


def _made_up(concentration: Tensor | float, exact: Tensor, seen: Tensor) -> Tensor:
    """What turns the model's (c - 1) log x, at the x that it has ``seen``, into c log x.

    Under a tiny c the ``exact`` logarithm is huge, so it must not appear in two terms that cancel.
    """
    return seen + concentration * (exact - seen)


def _above_underflow(log_value: Tensor) -> Tensor:
    return log_value.clamp(min=math.log(torch.finfo(log_value.dtype).tiny))


def sums_to_the_end(parts: Tensor) -> Tensor:
    return parts.flip(-1).cumsum(-1).flip(-1)


def log_sticks_left(like: Tensor) -> Tensor:
    return torch.arange(like.shape[-1], 0, -1, dtype=like.dtype, device=like.device).log()
