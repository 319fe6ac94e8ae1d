"""Walks in other coordinates, which go where those of the chain make the way hard.

Alternating between two sets of coordinates is interweaving (Yu and Meng, J. Comput. Graph.
Statist. 20, 2011).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import repeat
from .compose import draw_index
from .moves import WalkMove
from .state import ONE, Density, State, Stats, Transition, advance, scalar, select

_EVALUATIONS_PER_WALK, _MOST_WALKS = 6, 8
_STRETCH_STEP = 2.5  # about twice the standard deviation of log |x| for a Student-t
_JOINT_SHARE, _FLIP_SHARE = 0.25, 0.3


class ChartMove(NamedTuple):
    """A symmetric walk in the coordinates z = chart(x), which leaves |det ∂x/∂z| to the test."""

    walk: WalkMove
    chart: Callable[[Tensor], tuple[Tensor, Tensor]]  # gives z and log |det ∂x/∂z|
    inverse: Callable[[Tensor], Tensor]

    def propose(self, state: State) -> Tensor:
        z, _ = self.chart(state.position)
        return self.inverse(self.walk.propose(state._replace(position=z)))

    def log_density(self, proposed: State, current: State) -> Tensor:
        # A failed proposal is NaN, which the model should never see.
        return -self.chart(proposed.position.nan_to_num(0.0, 0.0, 0.0))[1]

    def updated(self, acceptance: Tensor) -> ChartMove:
        return self._replace(walk=self.walk.updated(acceptance))


class ChartDensity(NamedTuple):
    """The density of z = chart(x)."""

    density: Density
    inverse: Callable[[Tensor], tuple[Tensor, Tensor]]  # gives x and the terms of log |det ∂x/∂z|

    def __call__(self, z: Tensor) -> State:
        x, log_scales = self.inverse(z)
        state = self.density(x)
        log_density = state.log_density + log_scales.sum()
        usable = log_density < math.inf
        return state._replace(position=z, log_density=torch.where(usable, log_density, -math.inf))


class ChartTerms(NamedTuple):
    """The terms that a ``ChartDensity`` is the sum of."""

    terms: Callable[[Tensor], Tensor]
    inverse: Callable[[Tensor], tuple[Tensor, Tensor]]

    def __call__(self, z: Tensor) -> Tensor:
        x, log_scales = self.inverse(z)
        return torch.cat([self.terms(x.nan_to_num(0.0, 0.0, 0.0)), log_scales])


class InChart(NamedTuple):
    """``inner`` is built on ``density``, and sees the state in the coordinates z = chart(x)."""

    chart: Callable[[Tensor], tuple[Tensor, Tensor]]
    density: ChartDensity
    inner: Transition

    def step(self, state: State) -> tuple[InChart, State, Stats]:
        z, log_volume = self.chart(state.position)
        start = state._replace(position=z, log_density=state.log_density + log_volume)
        inner, end, stats = self.inner.step(start)
        moved = self.density.density(self.density.inverse(end.position)[0])
        # Where the chart breaks down, as at a scale of zero, the chain neither leaves nor arrives.
        is_valid = start.log_density.isfinite() & moved.log_density.isfinite()
        stats = stats.plus(Stats(evaluations=ONE))
        return self._replace(inner=inner), select(is_valid, moved, state), stats


class Interwoven(NamedTuple):
    """A kernel's own transition and then some walks, of which only the cost is reported."""

    own: Transition
    walks: Transition
    repeats: Tensor = ONE

    def step(self, state: State) -> tuple[Interwoven, State, Stats]:
        own, state, stats = self.own.step(state)
        walks, state, aside = repeat(self.repeats, advance, (self.walks, state, Stats()))
        stats = stats.plus(Stats(evaluations=aside.evaluations))
        return Interwoven(own, walks, self.repeats), state, stats

    def tuned(self, trace: Any) -> Interwoven:
        """So that they take a small share of the work."""
        cost = trace.stats.evaluations.sum() / trace.stats.tests.sum()
        return self._replace(repeats=scalar(min(1 + cost // _EVALUATIONS_PER_WALK, _MOST_WALKS)))


class StretchMove(NamedTuple):
    """Multiplies the offset from the centre by ±exp(ξ), so a few steps cross a polynomial tail.

    It takes one heavy coordinate or, as they may share a tail, all of them.
    """

    centre: Tensor
    is_heavy: Tensor  # 1 or 0 for each coordinate

    def propose(self, state: State) -> Tensor:
        x, like = state.position, state.log_density
        index = draw_index(self.is_heavy / self.is_heavy.sum(), like)
        is_joint = torch.rand_like(like) < _JOINT_SHARE
        picked = ((torch.arange(len(x), device=x.device) == index) | is_joint) & (self.is_heavy > 0)
        factor = (_STRETCH_STEP * torch.randn_like(like)).exp()
        factor = torch.where(torch.rand_like(like) < _FLIP_SHARE, -factor, factor)
        return torch.where(picked, self.centre + factor * (x - self.centre), x)

    def log_density(self, proposed: State, current: State) -> Tensor:
        """The move is symmetric in the logarithms of the offsets."""
        logs = (proposed.position - self.centre).abs().log()
        return -torch.where(self.is_heavy > 0, logs, 0.0).sum()

    def updated(self, acceptance: Tensor) -> StretchMove:
        return self
