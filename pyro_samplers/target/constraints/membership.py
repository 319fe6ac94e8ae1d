"""Tests whether a value or a parameter satisfies its constraint, without branching on it.

A user's constraint is asked through its ``check``. Those of torch and Pyro are tested here, since
their ``check`` may branch, or allow less rounding than data and float32 have.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from pyro.distributions import OrderedLogistic, constraints
from torch import Tensor, distributions
from torch.distributions.utils import lazy_property

from ..site import pad_right
from .supports import bounds, elementary, has_own_check, is_users

# Data on a simplex or a sphere are often rounded to a few digits.
_TOLERANCE = 1e-3
# The inverse of a symmetric matrix can be this far from symmetric in float32.
_ASYMMETRY = 1e-2
_JITTER = 1e-5  # lets a semidefinite matrix factorise

_ORDERED = (constraints.ordered_vector, constraints.positive_ordered_vector)
_SYMMETRIC = (
    constraints.symmetric,
    constraints.positive_definite,
    constraints.positive_semidefinite,
    constraints.corr_matrix,
)
_TRIANGULAR = (
    constraints.lower_triangular,
    constraints.lower_cholesky,
    constraints.corr_cholesky,
    constraints.softplus_lower_cholesky,
    constraints.unit_lower_cholesky,
)
_OTHERS = (
    constraints.simplex,
    constraints.sphere,
    constraints.boolean,
    constraints.one_hot,
    constraints.integer,
)
#: Each ``log_prob`` takes the logarithm of these parameters, so is NaN where they are out of range.
#: Testing them row by row would keep the compiler from summing a regression's data in advance.
IMPLIED = {
    distributions.Uniform.log_prob: {"low", "high"},  # of their difference
    distributions.Normal.log_prob: {"scale"},
    distributions.Cauchy.log_prob: {"scale"},
    distributions.Laplace.log_prob: {"scale"},
    distributions.StudentT.log_prob: {"scale", "df"},
    distributions.Exponential.log_prob: {"rate"},
    distributions.Gamma.log_prob: {"rate"},
}


def is_matrix_form(constraint: Any) -> bool:
    """Whether a constraint only asks for a symmetric or triangular matrix.

    It takes a mistake to fail that.
    """
    return elementary(constraint) in (constraints.symmetric, constraints.lower_triangular)


def form_of(constraint: Any) -> Any:
    """A constraint without the part that says that a matrix is positive definite."""
    if constraint in _SYMMETRIC:
        return constraints.symmetric
    return constraints.lower_triangular if constraint in _TRIANGULAR else constraint


def can_test(constraint: Any) -> bool:
    """Whether ``contains`` has anything to test."""
    base = elementary(constraint)
    return base is not constraints.real and (
        bounds(base) != (None, None)
        or base in _OTHERS + _ORDERED + _SYMMETRIC + _TRIANGULAR
        or has_own_check(constraint)
        or any(map(can_test, getattr(base, "cseq", ())))
    )


def contains(constraint: Any, value: Tensor, *, only_bounds: bool = False) -> Tensor:
    """Whether ``value`` satisfies a constraint, in a shape that broadcasts with it.

    ``only_bounds`` is for parameters, which need not be whole or add up to 1.
    """
    if is_users(constraint.check):
        inside = torch.as_tensor(constraint.check(value), device=value.device).bool()
        return pad_right(inside, max(value.dim() - inside.dim(), 0))
    if isinstance(constraint, constraints.independent):
        return contains(constraint.base_constraint, value, only_bounds=only_bounds)
    if not can_test(constraint):
        return torch.ones_like(value, dtype=torch.bool)
    if isinstance(constraint, constraints.cat | constraints.stack):
        return _in_parts(constraint, value, only_bounds)
    if constraint is constraints.simplex:
        return value >= 0 if only_bounds else (value >= 0) & _add_up_to_one(value)
    if constraint is constraints.sphere:
        return _add_up_to_one(value.square())
    if constraint is constraints.boolean or constraint is constraints.one_hot:
        inside = (value == 0) | (value == 1)
        return inside & _add_up_to_one(value) if constraint.event_dim else inside
    if constraint in _ORDERED:
        inside = (value[..., 1:] >= value[..., :-1]).all(-1, keepdim=True)
        return inside if constraint is constraints.ordered_vector else inside & (value >= 0)
    if constraint in _SYMMETRIC + _TRIANGULAR:
        return _is_such_a_matrix(constraint, value)
    if isinstance(constraint, constraints.multinomial):
        # log_prob takes the total from the counts, so torch lets total_count stay at its default.
        most = pad_right(constraint.upper_bound, 1)
        is_allowed = (value.sum(-1, keepdim=True) <= most) | (most == 1)
        return in_range(constraints.nonnegative_integer, value) & is_allowed
    return in_range(constraint, value, only_bounds)


def in_range(constraint: Any, value: Tensor, only_bounds: bool = False) -> Tensor:
    """Whether ``value`` is within the bounds of a constraint, and whole if that is discrete.

    A bound that is a plain number counts as closed: a value may have been rounded onto it, and
    ``log_prob`` can be trusted there.
    """
    lower, upper = bounds(constraint)
    tests = []
    if lower is not None:
        is_open = isinstance(constraint, constraints.greater_than) and isinstance(lower, Tensor)
        tests.append(value > lower if is_open else value >= lower)
    if upper is not None:
        is_open = isinstance(constraint, constraints.less_than | constraints.half_open_interval)
        tests.append(value < upper if is_open and isinstance(upper, Tensor) else value <= upper)
    if not tests or (constraint.is_discrete and value.is_floating_point() and not only_bounds):
        tests.append(value == torch.floor(value))
    inside = tests[0]
    for test in tests[1:]:
        inside = inside & test
    return inside


def _add_up_to_one(value: Tensor) -> Tensor:
    return (value.sum(-1, keepdim=True) - 1).abs() < _TOLERANCE


def _in_parts(constraint: Any, value: Tensor, only_bounds: bool) -> Tensor:
    dim, is_stack = constraint.dim, isinstance(constraint, constraints.stack)
    parts = value.unbind(dim) if is_stack else value.split(constraint.lengths, dim)
    tests = [
        contains(each, part, only_bounds=only_bounds).expand(part.shape)
        for each, part in zip(constraint.cseq, parts, strict=True)
    ]
    return torch.stack(tests, dim) if is_stack else torch.cat(tests, dim)


def _is_such_a_matrix(constraint: Any, matrix: Tensor) -> Tensor:
    """Whether a matrix has the form that a constraint asks for.

    NaN has any form, as it comes of an overflow at this point and not of a mistake.
    """
    diagonal = matrix.diagonal(dim1=-2, dim2=-1).unsqueeze(-1).abs()
    if constraint in _SYMMETRIC:
        wrong = (matrix - matrix.mT).abs() > _ASYMMETRY * diagonal.sqrt() * diagonal.sqrt().mT
    else:
        wrong = matrix.triu(1).abs() > _TOLERANCE * diagonal
    if constraint in _TRIANGULAR[1:]:
        wrong = wrong | (matrix.diagonal(dim1=-2, dim2=-1) < 0).unsqueeze(-1)
    elif constraint in _SYMMETRIC[1:]:
        if constraint is constraints.positive_semidefinite:
            matrix = matrix + (_JITTER * diagonal[..., 0] + _JITTER**4).diag_embed()
        wrong = wrong | (torch.linalg.cholesky_ex(matrix.detach()).info != 0)[..., None, None]
    if constraint is constraints.corr_cholesky:
        diagonal = matrix.square().sum(-1, keepdim=True)
    if constraint in (constraints.corr_cholesky, constraints.corr_matrix):
        wrong = wrong | ((diagonal - 1).abs() > _ASYMMETRY)
    return ~wrong


def ranged_parameters(fn: Any) -> Iterator[tuple[str, Tensor, Any]]:
    """The name, value and constraint of each parameter that ``log_prob`` does not itself test."""
    kind: Any = type(fn)
    inherited, is_declared_by_user = _declarations(kind)
    try:
        ranges = inherited | dict(fn.arg_constraints)
    except (AttributeError, NotImplementedError):
        ranges = inherited
    implied = () if is_declared_by_user else IMPLIED.get(inspect.unwrap(kind.log_prob), ())
    for name, constraint in ranges.items():
        if name in implied or not can_test(constraint):
            continue
        value = getattr(fn, "__dict__", {}).get(name)
        if value is None and is_declared_by_user:
            is_lazy = isinstance(getattr(kind, name, None), lazy_property)
            value = None if is_lazy else getattr(fn, name, None)
        if isinstance(value, Tensor):
            # Torch and Pyro factorise a matrix, which fails unless it is positive definite.
            yield name, value, constraint if is_users(kind.log_prob) else form_of(constraint)


@functools.lru_cache(maxsize=256)
def _declarations(kind: type) -> tuple[dict[str, Any], bool]:
    """The ranges that the class with the ``log_prob`` relies on, and whether a user declares any.

    Chi2 has Gamma's ``log_prob``, and so needs its ranges. A property of one of torch's or Pyro's
    classes only repeats a parameter that is found in that way, or in a distribution inside it.
    """
    if kind is OrderedLogistic:  # its ordered cutpoints imply that no probability is negative
        return {}, False
    owner = next((base for base in kind.__mro__ if "log_prob" in vars(base)), kind)
    declarer = next((base for base in kind.__mro__ if "arg_constraints" in vars(base)), kind)
    ranges = getattr(owner, "arg_constraints", None)
    return (ranges if isinstance(ranges, dict) else {}), is_users(declarer)
