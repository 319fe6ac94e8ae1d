"""The same remedy as in ``edges``, for distributions that are built from others.

The density of the unconstrained value follows from their parts, with no trip through the rounded
value. What ``log_prob`` then gives for that value is taken back, so it has only to be finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import (
    Independent,
    Kumaraswamy,
    LogisticNormal,
    MixtureSameFamily,
    RelaxedBernoulli,
    TransformedDistribution,
    constraints,
    transforms,
)
from torch.nn.functional import logsigmoid

from .bijections import Above, Between, Bijection, CheckedByRoundTrip, per_batch
from .edges import BetaEdges, DirichletEdges, GammaEdge, edges_of
from .supports import declared_support, elementary, hides_its_support, steps_of

_UNIT, _POSITIVE, _SIMPLEX = Between(0, 1), GammaEdge(1.0), DirichletEdges(1.0)
_PLAIN = {BetaEdges: _UNIT, GammaEdge: _POSITIVE, DirichletEdges: _SIMPLEX}
#: The supports that are what the transforms reach, and not a subclass's narrower one.
_REACHED = [kind.support for kind in (dist.AffineBeta, LogisticNormal, RelaxedBernoulli)]
_LINEAR_BEYOND = 40.0  # where log(1 - x^a) falls as the logit of x rises


@dataclass(frozen=True)
class Unrounded(CheckedByRoundTrip):
    """The value is ``origin + extent * share``, and ``onto`` gives the share."""

    fn: Any
    log_density: Callable[[Tensor], Tensor]  #: of the unconstrained value
    onto: Bijection
    origin: Any = 0.0
    extent: Any = 1.0
    coarseness: Any = 1.0  #: how many roundings short of a share of 1 ``log_prob`` is finite

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value = self.onto.forward(free)[0]
        if self.onto is not _SIMPLEX:
            value = self.origin + self.extent * self._off_the_edges(value)
        return value, self.log_density(free) - self.fn.log_prob(value)

    def inverse(self, value: Tensor) -> Tensor:
        share = (value - self.origin) / self.extent
        # A draw from the prior may have been rounded onto an edge. ``reaches`` refuses the others.
        return self.onto.inverse(share if self.onto is _SIMPLEX else self._off_the_edges(share))

    def free_shape(self, shape: torch.Size) -> torch.Size:
        return self.onto.free_shape(shape)

    def _off_the_edges(self, share: Tensor) -> Tensor:
        limits = torch.finfo(share.dtype)
        rounding = 2 * limits.eps * abs(self.origin / self.extent)
        share = share.clamp(min=rounding + limits.tiny / limits.eps)  # 1 / share is in the gradient
        if self.onto is _UNIT:
            share = share.clamp(max=1 - rounding - 4 * limits.eps * self.coarseness)
        return share


def unrounded(fn: Any) -> Unrounded | None:
    """None if ``fn`` has no such form."""
    log_prob, support = (getattr(type(fn), name, None) for name in ("log_prob", "support"))
    if log_prob is MixtureSameFamily.log_prob and support is MixtureSameFamily.support:
        return _mixture(fn)
    if log_prob is not TransformedDistribution.log_prob:
        return None
    if isinstance(fn, Kumaraswamy):
        return _kumaraswamy(fn) if support is Kumaraswamy.support else None
    if support is TransformedDistribution.support or support in _REACHED:
        return _transformed(fn)
    return None


def _core(fn: Any) -> Any:
    return _core(fn.base_dist) if type(fn).log_prob is Independent.log_prob else fn


def _part(fn: Any) -> Unrounded | None:
    """As ``unrounded``, but also for what needs none by itself."""
    core = _core(fn)
    edges = edges_of(core)
    if edges is None and (whole := unrounded(fn)):
        return whole
    is_positive = declared_support(core) in (constraints.positive, constraints.nonnegative)
    if edges is None and (not is_positive or hides_its_support(core)):
        return None
    onto = edges or Above(0)

    def log_density(free: Tensor) -> Tensor:
        value, log_jacobian = onto.forward(free)
        terms = fn.log_prob(value)
        assert log_jacobian is not None
        return terms + per_batch(log_jacobian, terms.dim())

    return Unrounded(fn, log_density, _PLAIN.get(type(onto), _POSITIVE))


def _mixture(fn: Any) -> Unrounded | None:
    components = fn.component_distribution
    if not edges_of(_core(components)) or not (part := _part(components)):
        return None

    def log_density(free: Tensor) -> Tensor:
        terms = part.log_density(free.unsqueeze(-1 - len(fn.event_shape)))
        return (terms + fn.mixture_distribution.logits).logsumexp(-1)

    return Unrounded(fn, log_density, part.onto)


def _kumaraswamy(fn: Any) -> Unrounded:
    a, b = fn.concentration1, fn.concentration0

    def log_density(free: Tensor) -> Tensor:
        near = free.clamp(max=_LINEAR_BEYOND)
        log_rest = (-torch.expm1(a * logsigmoid(near))).log() + near - free
        return (a * b).log() + a * logsigmoid(free) + logsigmoid(-free) + (b - 1) * log_rest

    return Unrounded(fn, log_density, _UNIT, coarseness=1 + 1 / a)


def _transformed(fn: Any) -> Unrounded | None:
    steps = [step for transform in fn.transforms for step in steps_of(transform)]
    affine: list[Any] = []
    while steps and type(steps[-1]) is transforms.AffineTransform:
        affine.insert(0, steps.pop())
    found = _squashed(fn.base_dist, steps) if steps else _part(fn.base_dist)
    if found is None or (affine and found.onto is _SIMPLEX):
        return None
    origin, extent = found.origin, found.extent
    for step in affine:
        origin, extent = step.loc + step.scale * origin, step.scale * extent
    return replace(found, fn=fn, origin=origin, extent=extent)


def _squashed(base: Any, steps: list[Any]) -> Unrounded | None:
    """If the last step takes the real line to an interval or a simplex."""
    kind = type(steps[-1])
    if kind not in (
        transforms.SigmoidTransform,
        transforms.TanhTransform,
        transforms.StickBreakingTransform,
    ):
        return None
    inner = TransformedDistribution(base, steps[:-1], validate_args=False) if steps[:-1] else base
    if elementary(declared_support(inner)) is not constraints.real or hides_its_support(inner):
        return None
    if kind is transforms.TanhTransform:  # tanh(u / 2) = 2 sigmoid(u) - 1
        log_stretch = inner.event_shape.numel() * math.log(2)
        return Unrounded(None, lambda u: inner.log_prob(u / 2) - log_stretch, _UNIT, -1.0, 2.0)
    return Unrounded(
        None, inner.log_prob, _UNIT if kind is transforms.SigmoidTransform else _SIMPLEX
    )
