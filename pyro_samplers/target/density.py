"""The log density of one site, made minus infinity where the distribution is not defined.

With validation off, many ``log_prob`` methods return a finite number for a value outside the
support, or for a parameter outside its range. Each such *condition* is offered to a ``Guard``,
which decides whether to test it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from pyro.distributions import MaskedMixture
from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    MixtureSameFamily,
    TransformedDistribution,
    constraints,
)

from .constraints.membership import can_test, contains, is_matrix_form, ranged_parameters
from .constraints.supports import declared_support, has_own_check, hides_its_support, is_users
from .site import Site, pad_right

#: Given a condition's label, tensor and constraint, says whether to test it.
Guard = Callable[[str, Tensor, Any], bool]

#: Labels of conditions on the site's value end with this; the others name a parameter.
VALUE = "value"
_COMPONENT = "components."


def guard_everything(label: str, tensor: Tensor, constraint: Any) -> bool:
    """The guard that tests all but the form of a matrix, which set-up tests once."""
    return not is_matrix_form(constraint)


def guard_values(label: str, tensor: Tensor, constraint: Any) -> bool:
    return label.endswith(VALUE) and not is_matrix_form(constraint)


def guard_mixture_components(label: str, tensor: Tensor, constraint: Any) -> bool:
    """The guard that tests only the conditions of a mixture's components.

    No others can fail at a point of positive density.
    """
    return _COMPONENT in label and not is_matrix_form(constraint)


def log_terms(site: Site, guard: Guard | None, stand_in: Tensor | None = None) -> Tensor:
    """A site's ``log_prob`` over the batch shape of its core, before masks and scale."""
    value = scorable(site)
    if stand_in is not None and isinstance(site.mask, Tensor):
        value = torch.where(pad_right(site.mask, len(site.core.event_shape)), value, stand_in)
    if guard is None or site.msg["args"] or site.msg["kwargs"] or not isinstance(value, Tensor):
        terms = site.core.log_prob(value, *site.msg["args"], **site.msg["kwargs"])
    else:
        terms = _guarded_log_prob(site.core, value, guard, "", site.is_latent)
    if site.expanded:
        batch_shape = site.shape[: len(site.fn.batch_shape) + site.folded_dims]
        terms = terms.expand(np.broadcast_shapes(terms.shape, batch_shape))
    return terms


def scorable(site: Site) -> Any:
    """The site's value in a dtype that ``log_prob`` takes, and that does not overflow in it."""
    value = site.value
    if not isinstance(value, Tensor) or value.dtype in (torch.float32, torch.float64):
        return value
    if value.is_floating_point():
        return value.float()
    if value.is_complex():
        return value
    if is_users(type(site.core).log_prob):  # it may index with the value, or choose by it
        return value if value.dtype in (torch.bool, torch.int32) else value.long()
    support = declared_support(site.core)
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    is_flag = support is constraints.boolean or value.dtype == torch.bool
    return value.to(torch.get_default_dtype()) if is_flag else value.long()


def distribution_log_density(fn: Any, value: Tensor) -> Tensor:
    """The total ``log_prob`` of any distribution, minus infinity outside its support."""
    return total(_guarded_log_prob(fn, value, guard_values, "", in_support=False))


def weighted(site: Site, terms: Tensor) -> Tensor:
    """Apply the site's scale and masks to its ``log_terms``."""
    if isinstance(site.scale, Tensor) or site.scale != 1:
        terms = terms * site.scale
    return terms if site.mask is None else torch.where(site.mask, terms, 0.0)


def total(terms: Tensor) -> Tensor:
    """Sum terms in float64, so that rounding in a long sum does not decide acceptance."""
    return terms.sum(dtype=torch.float64) if terms.dim() else terms.double()


def _guarded_log_prob(fn: Any, value: Tensor, guard: Guard, path: str, in_support: bool) -> Tensor:
    log_prob = type(fn).log_prob
    if log_prob is Independent.log_prob:
        terms = _guarded_log_prob(fn.base_dist, value, guard, path, in_support)
        dims = tuple(range(-fn.reinterpreted_batch_ndims, 0))
        return terms.sum(dims) if dims else terms
    if log_prob is MaskedMixture.log_prob:
        return torch.where(
            fn.mask,
            _guarded_log_prob(fn.component1, value, guard, path + "component1.", in_support),
            _guarded_log_prob(fn.component0, value, guard, path + "component0.", in_support),
        )
    if log_prob is MixtureSameFamily.log_prob:
        # A value may lie outside some components and inside others.
        padded = value.unsqueeze(-1 - len(fn.event_shape))
        terms = _guarded_log_prob(
            fn.component_distribution, padded, guard, path + _COMPONENT, False
        )
        tests = list(_parameter_tests(fn.mixture_distribution, guard, path + "weights."))
        return _where_all(tests, (terms + fn.mixture_distribution.logits).logsumexp(-1))
    # The tests come first because log_prob caches derived parameters on the distribution.
    tests = list(_parameter_tests(fn, guard, path))
    if not in_support or _has_checked_base(fn):
        tests += _value_tests(fn, value, guard, path)
    return _where_all(tests, fn.log_prob(value))


def _has_checked_base(fn: Any) -> bool:
    """Whether a user's check lies under transforms, where a latent's bijection does not see it."""
    if not isinstance(fn, TransformedDistribution):
        return False
    return has_own_check(declared_support(fn.base_dist)) or _has_checked_base(fn.base_dist)


def _where_all(tests: list[Tensor], terms: Tensor) -> Tensor:
    for test in tests:
        terms = torch.where(test, terms, -math.inf)
    return terms


def _value_tests(fn: Any, value: Tensor, guard: Guard, path: str) -> Iterator[Tensor]:
    batch_dims = max(value.dim() - len(getattr(fn, "event_shape", ())), 0)
    for label, tensor, support in _value_conditions(fn, value, path):
        if can_test(support) and guard(label, tensor, support):
            inside = contains(support, tensor)
            if getattr(fn, "event_shape", ()):
                inside = _all_beyond(inside, max(batch_dims, len(fn.batch_shape)))
            yield inside


def _value_conditions(fn: Any, value: Tensor, path: str) -> Iterator[tuple[str, Tensor, Any]]:
    if getattr(fn, "event_shape", ()) and value.dim() < len(fn.batch_shape + fn.event_shape):
        value = value.expand(np.broadcast_shapes(value.shape, fn.batch_shape + fn.event_shape))
    yield path + VALUE, value, declared_support(fn)
    if hides_its_support(fn):
        parts = [part for whole in fn.transforms for part in getattr(whole, "parts", [whole])]
        for index, transform in reversed(list(enumerate(parts))):
            yield f"{path}transform{index}.{VALUE}", value, transform.codomain
            value = transform.inv(value)
        yield from _value_conditions(fn.base_dist, value, path + "base_dist.")


def _parameter_tests(fn: Any, guard: Guard, path: str) -> Iterator[Tensor]:
    """Test the parameters of ``fn`` and of the distributions that it is built from."""
    tests = [
        _within_bounds(constraint, value)
        for name, value, constraint in ranged_parameters(fn)
        if guard(path + name, value, constraint)
    ]
    for name, attribute in list(getattr(fn, "__dict__", {}).items()):
        if isinstance(attribute, Distribution):
            tests += _parameter_tests(attribute, guard, f"{path}{name}.")
    batch_shape = getattr(fn, "batch_shape", ())
    for test in tests:
        aligned = test.shape[: len(batch_shape)] == batch_shape
        yield _all_beyond(test, len(batch_shape) if aligned else 0)


def _within_bounds(constraint: Any, value: Tensor) -> Tensor:
    if constraint is not constraints.simplex:
        return contains(constraint, value, only_bounds=True)
    distinct = value[tuple(slice(None if step else 1) for step in value.stride())]  # if expanded
    return contains(constraint, distinct, only_bounds=True).all(-1).expand(value.shape[:-1])


def _all_beyond(test: Tensor, dims: int) -> Tensor:
    return test.flatten(dims).all(-1) if test.dim() > dims else test


def stand_in_for(site: Site) -> Tensor | None:
    """A datum to put under the mask, if what is there has no finite density: NaN, -999 or the like.

    The mask hides such a term from the density, but not from the gradient or from an index.
    """
    if site.is_latent or not (isinstance(site.mask, Tensor) and isinstance(site.value, Tensor)):
        return None
    with suppress(IndexError, RuntimeError):
        if (site.mask | log_terms(site, None).isfinite()).all() and not site.value.isnan().any():
            return None
    event_dims = len(site.core.event_shape)
    data, kept = torch.broadcast_tensors(scorable(site).detach(), pad_right(site.mask, event_dims))
    usable = data[_all_beyond(kept & data.isfinite(), data.dim() - event_dims)]
    return usable[0] if len(usable) else data.new_ones(())
