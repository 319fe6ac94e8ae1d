"""Reads supports off distributions, and tests membership without branching."""

import itertools
import math
from typing import Any

import torch
from pyro.distributions import constraints as pyro_constraints
from torch import Tensor
from torch.distributions import TransformedDistribution, constraints, transforms

Bound = Tensor | float | None

# Data on a simplex are often rounded to a few digits.
_SIMPLEX_TOLERANCE = 1e-3


def declared_support(fn: Any) -> Any:
    """The support that a distribution declares, or None."""
    try:
        support = fn.support
    except (AttributeError, NotImplementedError):
        return None
    return None if constraints.is_dependent(support) else support


def has_discrete_support(fn: Any) -> bool:
    return getattr(declared_support(fn), "is_discrete", False)


def elementary(constraint: Any) -> Any:
    """Strip ``constraints.independent``."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def bounds(constraint: Any) -> tuple[Bound, Bound]:
    """The lower and upper bound of an elementary constraint, each None where there is none."""
    lower, upper = (getattr(constraint, name, None) for name in ("lower_bound", "upper_bound"))
    return _unless_infinite(lower), _unless_infinite(upper)


def _unless_infinite(bound: Bound) -> Bound:
    return None if isinstance(bound, float) and math.isinf(bound) else bound


def hides_its_support(fn: Any) -> bool:
    """Whether a transformed distribution declares more than its base can reach.

    Torch declares the last transform's codomain: the real line for a shifted exponential.
    """
    if getattr(type(fn), "support", None) is not TransformedDistribution.support:
        return False
    reached = declared_support(fn.base_dist)
    steps = [step for transform in fn.transforms for step in steps_of(transform)]
    following: Any
    for step, following in itertools.zip_longest(steps, steps[1:]):
        if _undoes_biject_to(step, following, reached):
            reached = following.domain
        elif _same_set(elementary(reached), elementary(step.domain)):
            reached = step.codomain
        else:
            return True
    return hides_its_support(fn.base_dist)


def steps_of(transform: Any) -> list[Any]:
    """The elementary transforms inside a transform, in the order in which they apply."""
    if isinstance(transform, transforms.ComposeTransform):
        return [step for part in transform.parts for step in steps_of(part)]
    if isinstance(transform, transforms.IndependentTransform):
        return steps_of(transform.base_transform)
    if isinstance(transform, transforms._InverseTransform):
        return [step.inv for step in reversed(steps_of(transform.inv))]
    return [transform]


def _undoes_biject_to(step: Any, following: Any, support: Any) -> bool:
    """Whether two steps take a bounded support to the real line, as in HaarReparam."""
    if not all(isinstance(each, transforms._InverseTransform) for each in (step, following)):
        return False
    lower, _ = bounds(elementary(support))
    return (
        isinstance(step.inv, transforms.AffineTransform)
        and isinstance(following.inv, transforms.ExpTransform | transforms.SigmoidTransform)
        and step.inv.loc is lower
    )


def _same_set(first: Any, second: Any) -> bool:
    if first is second:
        return True
    limits = bounds(first) + bounds(second)
    if any(isinstance(bound, Tensor) for bound in limits):
        return False
    return limits[:2] == limits[2:] != (None, None)


def can_test(constraint: Any) -> bool:
    """Whether ``contains`` has anything to test."""
    base = elementary(constraint)
    return (
        bounds(base) != (None, None)
        or base is constraints.simplex
        or base is constraints.boolean
        or base is constraints.one_hot
        or base is pyro_constraints.integer
    )


def contains(constraint: Any, value: Tensor, *, only_bounds: bool = False) -> Tensor:
    """Test element by element. Bounds count as closed: on them ``log_prob`` can be trusted."""
    base = elementary(constraint)
    if base is constraints.simplex:
        if only_bounds:
            return value >= 0
        return (value >= 0) & ((value.sum(-1, keepdim=True) - 1).abs() < _SIMPLEX_TOLERANCE)
    if base is constraints.boolean or base is constraints.one_hot:
        return (value == 0) | (value == 1)
    if isinstance(base, constraints.multinomial):  # its log_prob ignores total_count
        base = constraints.nonnegative_integer
    lower, upper = bounds(base)
    tests = []
    if lower is not None:
        tests.append(value >= lower)
    if upper is not None:
        tests.append(value <= upper)
    if not tests or (base.is_discrete and value.is_floating_point() and not only_bounds):
        tests.append(value == torch.floor(value))
    inside = tests[0]
    for test in tests[1:]:
        inside = inside & test
    return inside
