"""A user's own density, continued past the last value that floats resolve at an edge.

A power of the distance to the edge is a straight line in the unconstrained coordinate. So the
density is taken in float64 as far as that resolves, and goes on from there with the same slope.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from ..base import Evaluation, Target
from .bijections import Between, per_batch
from .supports import bounds, declared_support, elementary, is_users
from .unrounded import POSITIVE, SIMPLEX, UNIT, Unrounded

_LOG_RESOLUTION = -36 * math.log(2)  # a distance to an edge still has five digits there
_DEEPEST = -300.0  # for an edge at zero, where the square of the distance is still a float
_STEP = 4.0
_SLOPE_TOLERANCE = 1e-3

LogDensity = Callable[[Tensor], Tensor]
# A first look stays where a sampler may go too, as a model may take very long further out.
_FIRST_LOOK = 8.0
_MOST_SLOPE = 0.45  # a density that falls faster has next to no mass within rounding of the bound


def reach(edge: Any, extent: Any) -> Tensor:
    """The logarithm of the least share of ``extent`` that is resolved beside ``edge``."""
    ratio = torch.as_tensor(edge / extent).detach().double().abs()
    return (ratio.log() + _LOG_RESOLUTION).clamp(_DEEPEST, -3 * _STEP)


def steps_inside(free: Tensor, low: Any, high: Any, dims: int) -> tuple[Tensor, Tensor, Tensor]:
    """Points ``near`` and ``inner`` within the limits, and a ``ratio`` for each event.

    A function that is linear out there has f(free) = f(near) + ratio (f(near) - f(inner)).
    """
    near = free.clamp(min=low).clamp(max=high)
    excess = free - near
    ratio = excess.detach().abs()
    ratio = (ratio.amax(tuple(range(-dims, 0)), keepdim=True) if dims else ratio) / _STEP
    ratio = ratio.clamp(min=1.0)
    return near, near - excess / ratio, ratio.flatten(-dims)[..., 0] if dims else ratio


def slopes_at(log_density: LogDensity, edge: Tensor, inwards: Tensor | float) -> Tensor:
    """The slopes at which the log density rises from ``edge``, or NaN if it is not straight."""
    outer, middle, inner = (log_density(edge + inwards * _STEP * count) for count in range(3))
    slope = (middle - outer) / _STEP
    return torch.where(((inner - middle) / _STEP - slope).abs() < _SLOPE_TOLERANCE, slope, math.nan)


class _OnRange:
    """The log density of the unconstrained value, in float64."""

    def __init__(self, fn: Any) -> None:
        lower: Any
        upper: Any
        lower, upper = bounds(elementary(declared_support(fn)))
        self.fn, self.dims = fn, len(fn.event_shape)
        self.is_interval = lower is not None and upper is not None
        self.origin: Any = upper if lower is None else lower
        direction = 1.0 if upper is None else -1.0
        self.extent: Any = upper - lower if self.is_interval else direction
        self.low = reach(self.origin, self.extent)
        self.high = -reach(upper, self.extent) if self.is_interval else math.inf

    def resolved(self, free: Tensor) -> Tensor:
        share = free.sigmoid() if self.is_interval else free.exp()
        log_slope = free
        if self.is_interval:
            log_slope = 2 * logsigmoid(free) - free + torch.as_tensor(self.extent).log()
        log_slope = log_slope.flatten(-self.dims).sum(-1) if self.dims else log_slope
        return self.fn.log_prob(self.origin + self.extent * share) + log_slope

    def __call__(self, free: Tensor) -> Tensor:
        near, inner, ratio = steps_inside(free.double(), self.low, self.high, self.dims)
        there = self.resolved(near)
        return (there + ratio * (there - self.resolved(inner))).to(free.dtype)


def with_power_laws(fn: Any) -> Unrounded:
    """The bijection for a distribution that ``follows_power_laws``."""
    if elementary(declared_support(fn)) is constraints.simplex:

        def log_density(free: Tensor) -> Tensor:  # float64 reaches far enough towards zero
            value, log_jacobian = SIMPLEX.forward(free.double())
            terms = fn.log_prob(value)
            return (terms + per_batch(log_jacobian, terms.dim())).to(free.dtype)

        return Unrounded(fn, log_density, SIMPLEX)
    on = _OnRange(fn)
    return Unrounded(fn, on, UNIT if on.is_interval else POSITIVE, on.origin, on.extent)


@torch.no_grad()
def follows_power_laws(fn: Any, shape: torch.Size, device: torch.device) -> bool:
    """Whether a user's density is a power of the distance to each edge, and not flat at all."""
    support = elementary(declared_support(fn))
    if not is_users(type(fn).log_prob):
        return False
    zeros = torch.zeros(shape, dtype=torch.float64, device=device)
    try:
        if support is constraints.simplex:
            return bool(with_power_laws(fn).log_density(zeros[..., 1:] - 100).isfinite().all())
        if support.is_discrete or bounds(support) == (None, None):
            return False
        on = _OnRange(fn)
        edges = [(on.low, 1.0), (on.high, -1.0)][: 1 + on.is_interval]
        slopes = torch.stack([slopes_at(on.resolved, zeros + at, way) for at, way in edges])
    except (ArithmeticError, RuntimeError, TypeError, ValueError):  # it may not take float64
        return False
    flat = fn.event_shape.numel()
    return bool((slopes > 0).all() and ((slopes - flat).abs() > _SLOPE_TOLERANCE).any())


class Piles(NamedTuple):
    """The limits in each coordinate beyond which the log density is a straight line.

    They are for mass that a ``pyro.factor`` or a user's likelihood piles at a bound of another
    site. No one site has that density, so the whole model's is continued.
    """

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
            slope, inner = (_fall(target, start, limits, inside) for inside in (0.0, _STEP))
            return (slope > 0) & ((slope - inner).abs() < _SLOPE_TOLERANCE)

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
