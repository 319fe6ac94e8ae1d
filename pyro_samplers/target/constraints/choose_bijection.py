"""Picks the bijection onto a live distribution's support, which may depend on other latents."""

import functools
import math
from typing import Any

import pyro.distributions as dist
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from torch import Tensor
from torch.distributions import Independent, MixtureSameFamily, VonMises, biject_to, constraints

from .bijections import (
    IDENTITY,
    Above,
    Below,
    Between,
    Bijection,
    Circle,
    CorrelationMatrix,
    LowerCholesky,
    OpenEnded,
    PositiveDefinite,
    Transformed,
)
from .edges import CorrelationEdges, DirichletEdges, edges_of
from .supports import Bound, bounds, declared_support, elementary, hides_its_support
from .unrounded import unrounded, unrounded_array

_ANGLES = (VonMises, dist.SineBivariateVonMises, dist.SineSkewed)
_WRAPPERS = (Independent, MaskedDistribution, ExpandedDistribution)
_RANGES = (
    constraints.greater_than,
    constraints.greater_than_eq,
    constraints.less_than,
    constraints.interval,
    constraints.half_open_interval,
)


def bijection_for(fn: Any, open_ended: bool) -> Bijection:
    """Choose the map onto the support of ``fn``, or raise NotImplementedError.

    ``open_ended`` says that tensor bounds may be infinite, which costs more operations.
    """
    fixed = edges_of(fn) or unrounded(fn) or unrounded_array(fn) or _for_class(fn.__class__)
    if fixed is not None and "support" not in vars(fn):
        return fixed
    if isinstance(fn, _ANGLES):
        return Circle(fn.base_dist.mean if isinstance(fn, dist.SineSkewed) else fn.mean)
    if isinstance(fn, _WRAPPERS):
        return bijection_for(fn.base_dist, open_ended)
    if hides_its_support(fn) and all(transform.bijective for transform in fn.transforms):
        first = bijection_for(fn.base_dist, open_ended)
        return Transformed(first, fn.transforms, len(fn.batch_shape))
    return _onto(_support_of(fn), open_ended)


@functools.lru_cache(maxsize=256)
def _for_class(kind: type) -> Bijection | None:
    """The bijection that all instances share, if the support is a constant of the class."""
    support = getattr(kind, "support", None)
    if support is None or isinstance(support, property) or issubclass(kind, _ANGLES):
        return None
    if any(isinstance(bound, Tensor) for bound in bounds(elementary(support))):
        return None
    return _onto(elementary(support), open_ended=False)


def _onto(support: Any, open_ended: bool) -> Bijection:
    if support is constraints.real:
        return IDENTITY
    if type(support) in _RANGES:
        return _onto_range(*bounds(support), open_ended)
    if support is constraints.positive_definite or support is constraints.positive_semidefinite:
        return PositiveDefinite()
    if support is constraints.simplex:
        return DirichletEdges(1.0)
    if support is constraints.corr_cholesky:
        return CorrelationEdges()
    if support is dist.constraints.corr_matrix:
        return CorrelationMatrix()
    if support is constraints.lower_cholesky:
        return LowerCholesky()
    try:
        return Transformed(IDENTITY, [biject_to(support)], 0)
    except NotImplementedError:
        # A subclass narrows its parent's set, and ``Checked`` rejects the rest.
        if isinstance(support, _RANGES):
            return _onto_range(*bounds(support), open_ended)
        for parent in constraints.real, constraints.simplex:
            if isinstance(support, type(parent)):
                return _onto(parent, open_ended)
        raise


def _support_of(fn: Any) -> Any:
    """The elementary support; for a mixture, the smallest range that holds all components."""
    if not isinstance(fn, MixtureSameFamily):
        return elementary(declared_support(fn))
    components = fn.component_distribution
    support = _support_of(components)
    if type(support) not in _RANGES:
        return support
    shape, dim = components.batch_shape + components.event_shape, -1 - len(fn.event_shape)
    lower, upper = bounds(support)
    if isinstance(lower, Tensor):
        lower = lower.expand(shape).amin(dim)
    if isinstance(upper, Tensor):
        upper = upper.expand(shape).amax(dim)
    return constraints.interval(lower, upper)


def _onto_range(lower: Bound, upper: Bound, open_ended: bool) -> Bijection:
    if open_ended:
        return OpenEnded(
            -math.inf if lower is None else lower, math.inf if upper is None else upper
        )
    if upper is None:
        return IDENTITY if lower is None else Above(lower)
    return Below(upper) if lower is None else Between(lower, upper)


def may_be_open_ended(fn: Any) -> bool:
    """Whether a tensor bound of the support is infinite here, or can be elsewhere."""
    if type(fn).__name__ == "GeneralizedPareto":  # by name, as older torch lacks it
        return True
    if isinstance(fn, _WRAPPERS) or hides_its_support(fn):
        return may_be_open_ended(fn.base_dist)
    limits = bounds(_support_of(fn))
    return any(isinstance(bound, Tensor) and bool(bound.isinf().any()) for bound in limits)
