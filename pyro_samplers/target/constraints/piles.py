"""Mass that a ``pyro.factor`` or a user's likelihood piles at a bound of another site.

No one site has that density, so the whole model's is continued as in ``power_laws``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import Evaluation, Target
from .bijections import Between
from .power_laws import SLOPE_TOLERANCE, STEP, reach, steps_inside

# A first look stays where a sampler may go too, as a model may take very long further out.
_FIRST_LOOK = 8.0
_MOST_SLOPE = 0.45  # a density that falls faster has next to no mass within rounding of the bound


class Piles(NamedTuple):
    """The limits in each coordinate beyond which the log density is a straight line."""

    low: Tensor
    high: Tensor

    @classmethod
    def suspected(
        cls, target: Target, intervals: Mapping[str, Between], start: Tensor
    ) -> Piles | None:
        """The piles at the bounds towards which the log density falls slowly, if any."""
        low, high = torch.full_like(start, -math.inf), torch.full_like(start, math.inf)
        for name, onto in intervals.items():
            span, shape = target.unconstrained.spans[name], target.unconstrained.shapes[name]
            low[span] = reach(onto.lower, onto.upper - onto.lower).expand(shape).flatten()
            high[span] = -reach(onto.upper, onto.upper - onto.lower).expand(shape).flatten()

        def falls_slowly(limits: Tensor) -> Tensor:
            slope = _fall(target, start, limits, (limits.abs() - _FIRST_LOOK).nan_to_num())
            return (slope > 0) & (slope < _MOST_SLOPE)

        return cls(low, high)._where(falls_slowly)

    def confirmed(self, target: Target, start: Tensor) -> Piles | None:
        """The piles towards which the log density falls in a straight line, if any.

        ``target`` must have their sites in float64.
        """

        def is_straight(limits: Tensor) -> Tensor:
            slope, inner = (_fall(target, start, limits, inside) for inside in (0.0, STEP))
            return (slope > 0) & ((slope - inner).abs() < SLOPE_TOLERANCE)

        return self._where(is_straight)

    def sites(self, target: Target) -> list[str]:
        is_piled = self.low.isfinite() | self.high.isfinite()
        return [name for name, span in target.unconstrained.spans.items() if is_piled[span].any()]

    def continued(self, evaluate: Callable[[Tensor], Evaluation], position: Tensor) -> Evaluation:
        near, inner, ratio = steps_inside(position, self.low, self.high, dims=1)
        there, before = evaluate(near), evaluate(inner)
        log_density, log_jacobian = (
            a + ratio * (a - b) for a, b in zip(there[:2], before[:2], strict=True)
        )
        return Evaluation(log_density, log_jacobian, there.values)

    def _where(self, test: Callable[[Tensor], Tensor]) -> Piles | None:
        low, high = (x.where(test(x), x * math.inf) if x.isfinite().any() else x for x in self)
        return Piles(low, high) if low.isfinite().any() or high.isfinite().any() else None


@torch.enable_grad()
def _fall(target: Target, start: Tensor, limits: Tensor, inside: Tensor | float) -> Tensor:
    """The slope at which the log density falls outwards, so far inside the finite limits."""
    outwards = limits.sign()
    position = torch.where(limits.isfinite(), limits - outwards * inside, start).requires_grad_()
    try:
        (gradient,) = torch.autograd.grad(target.evaluate(position).log_density, position)
    except Exception:  # the model need not work there, nor in float64, nor have a gradient
        return torch.full_like(start, math.nan)
    return -outwards * gradient
