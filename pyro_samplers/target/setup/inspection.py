"""Examines one site closely at set-up, so that sampling can skip what never changes."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..constraints.membership import contains, is_matrix_form
from ..constraints.supports import bounds, elementary, has_own_check, is_users
from ..density import VALUE, guard_everything, log_terms, stand_in_for, weighted
from ..errors import ModelError
from ..scoring import Shortcuts
from ..site import Site, pad_right
from .mistakes import refuse_misshapen_data


class Inspection:
    """A site's log density in one run, with the operands of every condition on it."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.conditions: dict[str, tuple[Tensor, Any]] = {}
        is_own = is_users(type(site.core).log_prob)
        if not is_own:
            refuse_misshapen_data(site)
        self.stand_in = stand_in_for(site)
        try:
            self.terms = log_terms(site, self._note, self.stand_in)
        except (AttributeError, TypeError, ValueError) as error:
            if isinstance(site.value, Tensor):
                raise
            raise ModelError(
                f"The data observed at site {site.name!r} are a {type(site.value).__name__}, and "
                "Pyro needs a tensor. Convert them with torch.as_tensor(numpy.asarray(data))."
            ) from error
        except (IndexError, RuntimeError):
            # Categorical raises on data outside its support.
            if VALUE in self.conditions and not site.is_latent:
                self.refuse_bad_data()
            raise
        terms = weighted(site, self.terms).detach()
        # A user's log_prob may read its data in any shape, so only its result tells of repeats.
        if is_own and isinstance(site.value, Tensor) and terms.numel() > site.value.numel():
            refuse_misshapen_data(site)
        self.log_density = float(terms.sum())
        self.is_finite = math.isfinite(self.log_density)

    def _note(self, label: str, tensor: Tensor, constraint: Any) -> bool:
        self.conditions[label] = (tensor, constraint)
        return guard_everything(label, tensor, constraint)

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

    @torch.no_grad()
    def violation(self, label: str) -> str:
        """A sentence on how a condition fails where the mask keeps it, or else nothing."""
        tensor, constraint = self.conditions[label]
        is_value = label.endswith(VALUE)
        outside = ~contains(constraint, tensor, only_bounds=not is_value)
        if not outside.any():
            return ""
        name, kind = self.site.name, type(self.site.core).__name__
        if label == VALUE:
            count = self.count_unmasked(outside)
            return bool(count) * (
                f"The data observed at site {name!r} have {count} value(s) outside the support of "
                f"{kind}, {_described(constraint)}. Correct or mask them, or choose a distribution "
                "that allows them."
            )
        if (mask := self.site.mask) is not None and outside.shape[: mask.dim()] == mask.shape:
            if not outside[mask].any():
                return ""
        subject = "The value" if is_value else f"The parameter {label.rpartition('.')[2]!r}"
        return f"{subject} of {kind} at site {name!r} does not satisfy {_described(constraint)}."

    def refuse_bad_data(self) -> None:
        """Raise if the observed value is not finite or is outside the declared support."""
        self.refuse_missing_data()
        if violation := self.violation(VALUE):
            raise ModelError(violation)

    def refuse_missing_data(self) -> None:
        if count := self.count_unmasked(~self.site.value.isfinite()):
            raise ModelError(
                f"The data observed at site {self.site.name!r} have {count} NaN or infinite "
                "value(s). Remove them, hide them with poutine.mask, or impute them with obs_mask."
            )


def _described(constraint: Any) -> str:
    base = constraint if has_own_check(constraint) else elementary(constraint)
    if hasattr(base, "upper_bound") and base.event_dim:
        return f"counts that add up to at most total_count={base.upper_bound}"
    return type(base).__name__.strip("_") if has_own_check(base) else repr(base)


def shortcuts_for(first: Inspection, second: Inspection, settles: bool = True) -> Shortcuts:
    """Compare runs at two points: refuse bad data, and keep the conditions that can change.

    Without ``settles`` some latents have the same value at both points.
    """
    site = first.site
    is_data = (
        not site.is_latent
        and isinstance(site.value, Tensor)
        and (_is_fixed if settles else _is_same_memory)(site.value, second.site.value)
    )
    mask_is_fixed = _is_fixed(site.mask, second.site.mask)
    if is_data and mask_is_fixed and not first.is_finite and not second.is_finite:
        first.refuse_missing_data()

    settled = set()
    for label, (_, constraint) in first.conditions.items():
        if is_matrix_form(constraint):
            if (violation := first.violation(label)) and label in second.conditions:
                if second.violation(label):
                    raise ModelError(f"{violation} Check how the matrix is built.")
            settled.add(label)
            continue
        # What a user's check depends on cannot be seen.
        if label not in second.conditions or not mask_is_fixed or has_own_check(constraint):
            continue
        # Equal tensors could be a step function of a latent. The same memory holds data.
        is_constant = all(map(_is_same_memory, first.operands(label), second.operands(label)))
        if label == VALUE and is_data:
            limits = first.operands(label)[1:], second.operands(label)[1:]
            if hasattr(elementary(constraint), "cseq") or not all(map(_is_same_memory, *limits)):
                continue
            if settles and not first.is_finite:
                first.refuse_bad_data()
            is_constant = _is_same_memory(site.value, second.site.value)
        elif not is_constant or first.violation(label):
            continue
        if settles and is_constant:
            settled.add(label)

    is_settled = settled == set(first.conditions)
    guard = None if is_settled else partial(_guard_except, settled)
    return Shortcuts(type(site.core), guard, first.stand_in)


def _guard_except(settled: set[str], label: str, tensor: Tensor, constraint: Any) -> bool:
    return label not in settled and guard_everything(label, tensor, constraint)


def _is_same_memory(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return _is_fixed(first, second)
    return first is second or (first.is_set_to(second) and not second.requires_grad)


def _is_fixed(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and first == second
    if second.requires_grad or first.shape != second.shape:
        return False
    return first is second or bool(((first == second) | (first.isnan() & second.isnan())).all())
