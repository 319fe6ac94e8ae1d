"""Finds the parameters of a distribution that have a range to keep to."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from pyro.distributions import OrderedLogistic
from torch import Tensor, distributions
from torch.distributions.utils import lazy_property

from .membership import can_test, form_of
from .supports import is_users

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
