"""Langevin dynamics with no test."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import options
from ..geometry import Diagonal, identity_like
from ..target import SumsOut
from ..transitions import Stats, UnadjustedLangevin, scalar
from ..transitions.unadjusted import STEP_TIMES_CURVATURE
from .base import Kernel
from .plan import Plan


class PlainLangevin(Kernel):
    """The unadjusted Langevin algorithm, which is biased; ``Langevin`` is not.

    Each transition moves to x' = x + h ∇log p(x) + √(2h) ξ on the unconstrained scale, for standard
    normal ξ. It is ``UnadjustedLangevin``, in ``transitions/unadjusted.py``. ``Kernel`` describes
    the other arguments.

    Args:
        step_size: h, used to the letter. Without it, warm-up fits a preconditioner and a step that
            keep standard deviations within 5%, and the run warns where they may not be.
    """

    needs_gradient = True
    sums_out = SumsOut.MARKED

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[..., Any] | None = None,
        *,
        step_size: float | None = None,
        **common: Any,
    ) -> None:
        super().__init__(model, potential_fn, **common)
        self.step_size = None if step_size is None else options.positive("step_size", step_size)

    def transition(self, plan: Plan) -> UnadjustedLangevin:
        learns = self.step_size is None
        metric = identity_like(plan.example) if learns else Diagonal(torch.ones_like(plan.example))
        epsilon = math.sqrt(2 * (self.step_size or STEP_TIMES_CURVATURE))
        return UnadjustedLangevin(plan.density, metric, scalar(epsilon), learns)

    def step_size_of(self, transition: UnadjustedLangevin) -> float:
        return transition.epsilon.item() ** 2 / 2

    def concerns(self, transitions: Sequence[UnadjustedLangevin], totals: Stats) -> list[str]:
        if self.step_size is None and transitions[0].is_off_target(totals, tolerance=3):
            return [
                "The posterior's curvature varies too much for PlainLangevin, so its standard "
                "deviations may be off by more than 5%. Use Langevin, which is exact."
            ]
        if totals.divergences > 0.01 * totals.tests:
            return [
                f"step_size={self.step_size:g} is too long here: many steps overshot. "
                "Shorten it, or use Langevin, which is exact."
            ]
        return []
