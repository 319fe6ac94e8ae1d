"""Reads supports off distributions."""

import itertools
import math
from typing import Any

from torch import Tensor
from torch.distributions import TransformedDistribution, constraints, transforms

Bound = Tensor | float | None


def is_users(code: Any) -> bool:
    """Whether a class or function is written outside torch and Pyro."""
    return not (getattr(code, "__module__", None) or "").startswith(("torch.", "pyro."))


def has_own_check(constraint: Any) -> bool:
    """Whether only a user's ``check`` can tell what a constraint, or a part of it, admits."""
    if not isinstance(constraint, constraints.Constraint):
        return False
    if is_users(constraint.check):
        return True
    if isinstance(constraint, constraints.independent):
        return has_own_check(constraint.base_constraint)
    return any(map(has_own_check, getattr(constraint, "cseq", ())))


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
    """A constraint without the ``constraints.independent`` around it."""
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
    if has_own_check(first):
        return False
    limits = bounds(first) + bounds(second)
    if any(isinstance(bound, Tensor) for bound in limits):
        return False
    return limits[:2] == limits[2:] != (None, None)
