"""Examines one site closely at set-up, so that sampling can skip what never changes."""

import math
from typing import Any

import torch
from torch import Tensor

from .density import VALUE, log_terms, stand_in_for, weighted
from .errors import ModelError
from .scoring import Plan
from .site import Site, pad_right
from .supports import bounds, contains, elementary


class Inspection:
    """A site's log density in one run, with the operands of every condition on it."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.conditions: dict[str, tuple[Tensor, Any]] = {}
        self.stand_in = stand_in_for(site)
        try:
            self.terms = log_terms(site, self._note, self.stand_in)
        except (AttributeError, TypeError) as error:
            if isinstance(site.value, Tensor):
                raise
            raise ModelError(
                f"The data observed at site {site.name!r} are a {type(site.value).__name__}, and "
                "Pyro needs a tensor. Convert them with torch.as_tensor(numpy.asarray(data))."
            ) from error
        except (IndexError, RuntimeError):
            # Categorical raises on data outside its support.
            if VALUE in self.conditions:
                self.refuse_bad_data()
            raise
        self.log_density = float(weighted(site, self.terms).detach().sum())
        self.is_finite = math.isfinite(self.log_density)

    def _note(self, label: str, tensor: Tensor, constraint: Any) -> bool:
        self.conditions[label] = (tensor, constraint)
        return True

    def agrees_with(self, other: "Inspection") -> bool:
        if not self.is_finite and not other.is_finite:
            return True
        # The slack is for sums whose order varies, as on a GPU.
        slack = 8 * torch.finfo(self.terms.dtype).eps if self.terms.is_floating_point() else 0.0
        return math.isclose(self.log_density, other.log_density, rel_tol=slack, abs_tol=slack)

    def operands(self, label: str) -> list[Any]:
        tensor, constraint = self.conditions[label]
        return [tensor, *bounds(elementary(constraint))]

    def count_unmasked(self, flags: Tensor) -> int:
        """Count the flagged entries of the value that the mask keeps."""
        if self.site.mask is not None:
            flags = flags & pad_right(self.site.mask, len(self.site.core.event_shape))
        return int(flags.sum())

    def refuse_bad_data(self) -> None:
        """Raise if the observed value is not finite or is outside the declared support."""
        self.refuse_missing_data()
        value, support = self.conditions[VALUE]
        if count := self.count_unmasked(~contains(support, value)):
            raise ModelError(
                f"The data observed at site {self.site.name!r} have {count} value(s) outside the "
                f"support of {type(self.site.core).__name__}, {elementary(support)}. Correct or "
                "mask them, or choose a distribution that allows them."
            )

    def refuse_missing_data(self) -> None:
        if count := self.count_unmasked(~self.site.value.isfinite()):
            raise ModelError(
                f"The data observed at site {self.site.name!r} have {count} NaN or infinite "
                "value(s). Remove them, hide them with poutine.mask, or impute them with obs_mask."
            )


def plan_for(first: Inspection, second: Inspection, settles: bool = True) -> Plan:
    """Compare runs at two points: refuse bad data, and keep the conditions that can change."""
    site = first.site
    is_data = (
        not site.is_latent
        and isinstance(site.value, Tensor)
        and _is_fixed(site.value, second.site.value)
    )
    mask_is_fixed = _is_fixed(site.mask, second.site.mask)
    if is_data and mask_is_fixed and not first.is_finite and not second.is_finite:
        first.refuse_missing_data()

    settled = set()
    for label, (tensor, constraint) in first.conditions.items():
        if label not in second.conditions or not mask_is_fixed:
            continue
        if not all(map(_is_fixed, first.operands(label), second.operands(label))):
            continue
        has_tensor_bound = any(isinstance(bound, Tensor) for bound in first.operands(label)[1:])
        if label == VALUE and is_data and (settles or not has_tensor_bound):
            first.refuse_bad_data()
        elif not contains(constraint, tensor, only_bounds=not label.endswith(VALUE)).all():
            continue
        # A tensor bound could be a step function of a latent, equal at both points by chance.
        if settles and not has_tensor_bound:
            settled.add(label)

    is_settled = settled == set(first.conditions)
    guard = None if is_settled else _GuardExcept(frozenset(settled))
    return Plan(type(site.core), guard, first.stand_in)


class _GuardExcept:
    def __init__(self, settled: frozenset[str]) -> None:
        self._settled = settled

    def __call__(self, label: str, tensor: Tensor, constraint: Any) -> bool:
        return label not in self._settled


def _is_fixed(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and first == second
    if second.requires_grad or first.shape != second.shape:
        return False
    return first is second or bool(((first == second) | (first.isnan() & second.isnan())).all())
