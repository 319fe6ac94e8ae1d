"""A user's own density, continued past the last value that floats resolve at an edge.

A power of the distance to the edge is a straight line in the unconstrained coordinate. So the
density is taken in float64 as far as that resolves, and goes on from there with the same slope.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from .bijections import per_batch
from .supports import bounds, declared_support, elementary, is_users
from .unrounded import POSITIVE, SIMPLEX, UNIT, Unrounded

_LOG_RESOLUTION = -36 * math.log(2)  # a distance to an edge still has five digits there
_DEEPEST = -300.0  # for an edge at zero, where the square of the distance is still a float
STEP = 4.0
SLOPE_TOLERANCE = 1e-3

LogDensity = Callable[[Tensor], Tensor]


def reach(edge: Any, extent: Any) -> Tensor:
    """The logarithm of the least share of ``extent`` that is resolved beside ``edge``."""
    ratio = torch.as_tensor(edge / extent).detach().double().abs()
    return (ratio.log() + _LOG_RESOLUTION).clamp(_DEEPEST, -3 * STEP)


def steps_inside(free: Tensor, low: Any, high: Any, dims: int) -> tuple[Tensor, Tensor, Tensor]:
    """Points ``near`` and ``inner`` within the limits, and a ``ratio`` for each event.

    A function that is linear out there has f(free) = f(near) + ratio (f(near) - f(inner)).
    """
    near = free.clamp(min=low).clamp(max=high)
    excess = free - near
    ratio = excess.detach().abs()
    ratio = (ratio.amax(tuple(range(-dims, 0)), keepdim=True) if dims else ratio) / STEP
    ratio = ratio.clamp(min=1.0)
    return near, near - excess / ratio, ratio.flatten(-dims)[..., 0] if dims else ratio


def slopes_at(log_density: LogDensity, edge: Tensor, inwards: Tensor | float) -> Tensor:
    """The slopes at which the log density rises from ``edge``, or NaN if it is not straight."""
    outer, middle, inner = (log_density(edge + inwards * STEP * count) for count in range(3))
    slope = (middle - outer) / STEP
    return torch.where(((inner - middle) / STEP - slope).abs() < SLOPE_TOLERANCE, slope, math.nan)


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
    return bool((slopes > 0).all() and ((slopes - flat).abs() > SLOPE_TOLERANCE).any())
