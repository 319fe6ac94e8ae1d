"""Walks in other coordinates, which go where those of the chain make the way hard.

Alternating between two sets of coordinates is interweaving (Yu and Meng, J. Comput. Graph.
Statist. 20, 2011).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import repeat
from ..geometry import LearnedTransform, Transform
from .compose import draw_index
from .state import ONE, Density, State, Stats, Terms, Transition, advance, scalar, select

_EVALUATIONS_PER_WALK, _MOST_WALKS = 6, 8
_STRETCH_STEP = 2.5  # about twice the standard deviation of log |x| for a Student-t
_JOINT_SHARE, _FLIP_SHARE = 0.25, 0.3


class TransformedDensity(NamedTuple):
    """The density p(T(z)) |det ∂T/∂z| of the coordinates z of a transform T.

    A state's ``values`` end with x = T(z), log p(x) and its gradient, so that going back costs no
    evaluation. The state has a gradient of its own only if the transform is learned.
    """

    density: Density
    transform: Transform | LearnedTransform

    def __call__(self, z: Tensor) -> State:
        x, *change = self.transform.forward(z)
        return _pulled_back(self.density(x), z, *change)


def _pulled_back(state: State, z: Tensor, log_det: Any, pullback: Any = None) -> State:
    log_density, gradient = state.log_density + log_det.sum(), state.gradient[:0]
    if pullback and len(state.gradient):
        gradient = pullback(state.gradient).nan_to_num(0.0, 0.0, 0.0)
    return state._replace(
        position=z,
        log_density=torch.where(log_density < math.inf, log_density, -math.inf),
        gradient=gradient,
        values=torch.cat([state.values, state.position, state.log_density[None], state.gradient]),
    )


class TransformedTerms(NamedTuple):
    """The terms that a ``TransformedDensity`` is the sum of."""

    terms: Terms
    transform: Transform

    def __call__(self, z: Tensor) -> Tensor:
        x, log_det = self.transform.forward(z)
        return torch.cat([self.terms(x.nan_to_num(0.0, 0.0, 0.0)), log_det])


class Reparameterised(NamedTuple):
    """A transition in a transform's coordinates. ``inner`` is built on a ``TransformedDensity``."""

    transform: Transform | LearnedTransform
    inner: Transition

    def step(self, state: State) -> tuple[Reparameterised, State, Stats]:
        start = _pulled_back(state, *self.transform.inverse(state.position))
        inner, end, stats = self.inner.step(start)
        sizes = [len(state.values), len(state.position), 1, len(state.gradient)]
        values, x, log_density, gradient = end.values.split(sizes)
        moved = State(x, log_density[0], gradient, values, end.log_jacobian)
        # Where the transform fails, as at a scale of zero, the chain neither leaves nor arrives.
        moved = select(start.log_density > -math.inf, moved, state)
        return self._replace(inner=inner), moved, stats


class Interweaving(NamedTuple):
    """A kernel's own transition and then some walks, of which only the cost is reported."""

    own: Transition
    walks: Transition
    repeats: Tensor = ONE
    learns: bool = True

    def step(self, state: State) -> tuple[Interweaving, State, Stats]:
        own, state, stats = self.own.step(state)
        walks, state, aside = repeat(self.repeats, advance, (self.walks, state, Stats()))
        stats = stats.plus(Stats(evaluations=aside.evaluations))
        return self._replace(own=own, walks=walks), state, stats

    def tuned(self, trace: Any) -> Interweaving:
        """Set the number of walks so that they take a small share of the work."""
        if not self.learns:
            return self
        cost = trace.stats.evaluations.sum() / trace.stats.tests.sum()
        return self._replace(repeats=scalar(min(1 + cost // _EVALUATIONS_PER_WALK, _MOST_WALKS)))


class ScaleMove(NamedTuple):
    """A scale move, which multiplies the offset from the centre by ±exp(ξ).

    A few such steps cross a polynomial tail. It takes one heavy coordinate or, as they may share a
    tail, all of them.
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
        """Evaluate log q, up to a term that is symmetric in the logarithms of the offsets."""
        logs = (proposed.position - self.centre).abs().log()
        return -torch.where(self.is_heavy > 0, logs, 0.0).sum()

    def updated(self, acceptance: Tensor) -> ScaleMove:
        return self
