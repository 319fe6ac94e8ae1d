"""Bijections that resolve edges as in ``edges``, for distributions built from others.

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
from .edges import BetaEdges, CorrelationEdges, DirichletEdges, GammaEdge, edges_of
from .supports import declared_support, elementary, hides_its_support, steps_of

UNIT, POSITIVE, SIMPLEX = Between(0, 1), GammaEdge(1.0), DirichletEdges(1.0)
_FACTORS = CorrelationEdges()
_PLAIN = {BetaEdges: UNIT, GammaEdge: POSITIVE, DirichletEdges: SIMPLEX}
#: The supports that are what the transforms reach, and not a subclass's narrower one.
_REACHED = [kind.support for kind in (dist.AffineBeta, LogisticNormal, RelaxedBernoulli)]
_LINEAR_BEYOND = 40.0  # where log(1 - x^a) falls as the logit of x rises


@dataclass(frozen=True)
class Unrounded(CheckedByRoundTrip):
    """The bijection onto ``origin + extent * share``, where ``onto`` gives the share."""

    fn: Any
    log_density: Callable[[Tensor], Tensor]  #: of the unconstrained value
    onto: Bijection
    origin: Any = 0.0
    extent: Any = 1.0
    coarseness: Any = 1.0  #: how many roundings short of a share of 1 ``log_prob`` is finite

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value = self.onto.forward(free)[0]
        if self.onto is not SIMPLEX:
            value = self.origin + self.extent * self._off_the_edges(value)
        return value, self.log_density(free) - self.fn.log_prob(value)

    def inverse(self, value: Tensor) -> Tensor:
        share = (value - self.origin) / self.extent
        # A draw from the prior may have been rounded onto an edge. ``reaches`` refuses the others.
        return self.onto.inverse(share if self.onto is SIMPLEX else self._off_the_edges(share))

    def free_shape(self, shape: torch.Size) -> torch.Size:
        return self.onto.free_shape(shape)

    def _off_the_edges(self, share: Tensor) -> Tensor:
        limits = torch.finfo(share.dtype)
        rounding = 2 * limits.eps * abs(self.origin / self.extent)
        share = share.clamp(min=rounding + limits.tiny / limits.eps)  # 1 / share is in the gradient
        if self.onto is UNIT:
            share = share.clamp(max=1 - rounding - 4 * limits.eps * self.coarseness)
        return share


@dataclass(frozen=True)
class UnroundedOrder(CheckedByRoundTrip):
    """The bijection for ``OrderedTransform`` of ``base``.

    That one's sums round a small gap away after a large one.
    """

    fn: Any
    base: Any

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        limits = torch.finfo(free.dtype)
        first = free[..., :1]
        gaps = free[..., 1:].clamp(max=math.log(limits.max * limits.eps)).exp()
        least = 4 * limits.eps * (first.abs() + gaps.cumsum(-1)) + limits.tiny / limits.eps
        value = torch.cat([first, gaps.maximum(least)], -1).cumsum(-1)
        return value, self.base.log_prob(free) - self.fn.log_prob(value)

    def inverse(self, value: Tensor) -> Tensor:
        # A draw from the prior may have lost a gap. ``reaches`` refuses values out of order.
        gaps = value.diff(dim=-1).clamp(min=torch.finfo(value.dtype).tiny)
        return torch.cat([value[..., :1], gaps.log()], -1)


@dataclass(frozen=True)
class UnroundedCorrelation(CheckedByRoundTrip):
    """The bijection for ``LKJ``.

    The model sees a matrix that is just far enough from singular to factorise.
    """

    fn: Any

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        factor, log_jacobian = _FACTORS.forward(free)
        value = _regular(factor @ factor.mT)
        terms = self.fn.base_dist.log_prob(factor) - self.fn.log_prob(value)
        return value, terms + log_jacobian.sum((-2, -1))

    def inverse(self, value: Tensor) -> Tensor:
        return _FACTORS.inverse(torch.linalg.cholesky_ex(_regular(value)).L)

    def free_shape(self, shape: torch.Size) -> torch.Size:
        return _FACTORS.free_shape(shape)


def _regular(correlation: Tensor) -> Tensor:
    side = correlation.shape[-1]
    is_diagonal = torch.eye(side, dtype=torch.bool, device=correlation.device)
    shrunk = correlation * (1 - 2 * side * torch.finfo(correlation.dtype).eps)
    return torch.where(is_diagonal, 1.0, shrunk)


def unrounded_array(fn: Any) -> Bijection | None:
    """The bijection of an ordered vector or a correlation matrix, or None for any other."""
    if getattr(type(fn), "log_prob", None) is not TransformedDistribution.log_prob:
        return None
    if isinstance(fn, dist.LKJ):
        return UnroundedCorrelation(fn) if fn.support is dist.LKJ.support else None
    if type(fn).support is not TransformedDistribution.support:
        return None
    steps = [step for transform in fn.transforms for step in steps_of(transform)]
    if not steps or type(steps[-1]) is not dist.transforms.OrderedTransform:
        return None
    base = _on_the_real_line(fn.base_dist, steps[:-1])
    return None if base is None else UnroundedOrder(fn, base)


def _on_the_real_line(base: Any, steps: list[Any]) -> Any:
    """The distribution of ``base`` after these transforms, if that can take any real value."""
    inner = TransformedDistribution(base, steps, validate_args=False) if steps else base
    is_real = elementary(declared_support(inner)) is constraints.real
    return inner if is_real and not hides_its_support(inner) else None


def unrounded(fn: Any) -> Unrounded | None:
    """The bijection that resolves the edges of ``fn``, or None if it has no such form."""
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
    """The result of ``unrounded``, but also for a distribution that needs none by itself."""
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

    return Unrounded(fn, log_density, _PLAIN.get(type(onto), POSITIVE))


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
        log_rest = (-torch.expm1(a * logsigmoid(near))).log()
        up_to_near = a * logsigmoid(free) + logsigmoid(-near) + (b - 1) * log_rest
        return (a * b).log() + up_to_near - b * (free - near)

    return Unrounded(fn, log_density, UNIT, coarseness=1 + 1 / a)


def _transformed(fn: Any) -> Unrounded | None:
    steps = [step for transform in fn.transforms for step in steps_of(transform)]
    affine: list[Any] = []
    while steps and type(steps[-1]) is transforms.AffineTransform:
        affine.insert(0, steps.pop())
    found = _squashed(fn.base_dist, steps) if steps else _part(fn.base_dist)
    if found is None or (affine and found.onto is SIMPLEX):
        return None
    origin, extent = found.origin, found.extent
    for step in affine:
        origin, extent = step.loc + step.scale * origin, step.scale * extent
    return replace(found, fn=fn, origin=origin, extent=extent)


def _squashed(base: Any, steps: list[Any]) -> Unrounded | None:
    """The bijection for a last step from the real line to an interval or a simplex, if any."""
    kind = type(steps[-1])
    if kind not in (
        transforms.SigmoidTransform,
        transforms.TanhTransform,
        transforms.StickBreakingTransform,
    ):
        return None
    if (inner := _on_the_real_line(base, steps[:-1])) is None:
        return None
    if kind is transforms.TanhTransform:  # tanh(u / 2) = 2 sigmoid(u) - 1
        log_stretch = inner.event_shape.numel() * math.log(2)
        return Unrounded(None, lambda u: inner.log_prob(u / 2) - log_stretch, UNIT, -1.0, 2.0)
    return Unrounded(None, inner.log_prob, UNIT if kind is transforms.SigmoidTransform else SIMPLEX)
