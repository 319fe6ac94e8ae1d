"""Langevin dynamics with no test."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import options
from ..chains.history import Trace
from ..chains.state import ChainState
from ..geometry import Diagonal, identity_like
from ..target import SumsOut
from ..transitions import Stats, UnadjustedLangevin, hooks, scalar
from ..transitions.state import parts_of
from ..transitions.unadjusted import STEP_TIMES_CURVATURE
from ..warmup.cost import affordable_thinning
from ..warmup.schedule import Schedule, WarmupConfig
from .base import Kernel
from .plan import Plan

_MOST_SHORTENINGS = 3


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

    def warmup_schedule(self, plan: Plan, chain: ChainState, config: WarmupConfig) -> Schedule:
        schedule = super().warmup_schedule(plan, chain, config)
        return *schedule, *[ShorteningWindows(config.thinning)] * (self.step_size is None)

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


class ShorteningWindows(NamedTuple):
    """Windows at the run's thinning, which are long enough to meet a stiff tail.

    Each that finds the step too long shortens it, and thins so that a draw covers the same time.
    """

    thinning: int | None  #: as the user gave it
    window: int = 0
    made: int = 0

    def init(self, chain: ChainState) -> tuple[ShorteningWindows, ChainState]:
        chain = chain._replace(thinning=self.thinning or chain.thinning)
        return self._replace(window=chain.warmup.steps // 4 + 1), chain

    def update(self, chain: ChainState, trace: Trace) -> tuple[ShorteningWindows, ChainState]:
        transition = hooks.tuned(chain.transition, trace)
        old, new = (next(parts_of(x, UnadjustedLangevin)) for x in (chain.transition, transition))
        slower, made = (old.epsilon / new.epsilon).item() ** 2, self.made + 1
        if slower == 1:
            return self._replace(window=0), chain
        thinning = min(round(slower * chain.thinning), affordable_thinning(chain, True))
        chain = chain._replace(transition=transition, thinning=self.thinning or thinning)
        chain = chain.noting(autocorrelation_time=slower * chain.warmup.autocorrelation_time)
        return self._replace(window=self.window * (made < _MOST_SHORTENINGS), made=made), chain

    def final(self, chain: ChainState) -> ChainState:
        return chain
