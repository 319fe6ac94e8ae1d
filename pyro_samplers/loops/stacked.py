"""The distribution of a site that has one row for each step of a scan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from pyro.distributions import Delta, TorchDistribution, Unit
from torch import Tensor
from torch.distributions import constraints

from ..target.constraints.supports import bounds, declared_support, elementary
from ..target.density import weighted
from ..target.site import Site


class Stacked(TorchDistribution):
    """The distributions that the steps had in one run, with their masks and scales.

    Time is an event dimension, since the steps depend on each other.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, steps: Sequence[Site], shape: torch.Size) -> None:
        self._steps, self.has_rsample = steps, steps[0].fn.has_rsample
        super().__init__(torch.Size(), shape, validate_args=False)

    @staticmethod
    def of(steps: Sequence[Site], value: Tensor) -> Any:
        """Factors and deterministic sites keep the classes by which handlers know them."""
        fn = Stacked(steps, value.shape)
        if steps[0].is_factor:
            return Unit(fn.step_terms(value), has_rsample=fn.has_rsample).to_event()
        if steps[0].is_deterministic:
            delta = Delta(value, fn.log_prob(value), value.dim())
            return delta.mask(False) if steps[0].mask is False else delta
        return fn

    @cached_property
    def support(self) -> Any:  # type: ignore[override]
        first = self._steps[0].fn
        if not all(same_support(step.fn, first) for step in self._steps):
            return constraints.dependent
        return constraints.independent(first.support, self.event_dim - first.support.event_dim)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draw each step from its distribution, without letting it affect the later ones."""
        rows = self.event_shape[1:]
        fns = [step.fn.expand(rows[: len(rows) - step.fn.event_dim]) for step in self._steps]
        return torch.stack([fn(torch.Size(sample_shape)) for fn in fns], len(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        terms = self.step_terms(value)
        return terms.flatten(value.dim() - self.event_dim).sum(-1)

    def step_terms(self, value: Tensor) -> Tensor:
        axis = value.dim() - self.event_dim
        pairs = zip(self._steps, value.unbind(axis), strict=True)
        return torch.stack([_terms(step, row) for step, row in pairs], axis)


def _terms(step: Site, value: Tensor) -> Tensor:
    if step.mask is False:
        return torch.zeros(value.shape[: value.dim() - len(step.core.event_shape)])
    return weighted(step, step.core.log_prob(value))


class Scored(TorchDistribution):
    """An observed site whose terms the loop has computed. They hold only for its own data."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real

    def __init__(self, terms: Tensor, event_shape: torch.Size) -> None:
        self.terms = terms
        super().__init__(terms.shape, event_shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.terms


def same_support(fn: Any, other: Any) -> Tensor:
    """Whether two distributions of one sample statement have equal bounds."""
    is_same = torch.tensor(True)
    limits = [bounds(elementary(declared_support(each))) for each in (fn, other)]
    for one, another in zip(*limits, strict=True):
        if isinstance(one, Tensor):
            is_same = is_same & ~((one - another).abs() > 0).any()
    return is_same
