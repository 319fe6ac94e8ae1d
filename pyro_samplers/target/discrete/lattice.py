"""Discrete latents. A position holds them as whole numbers, and a one-hot site as its index."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import DirichletMultinomial, ZeroInflatedDistribution
from pyro.distributions import constraints as pyro_constraints
from torch import Tensor
from torch.distributions import MixtureSameFamily, Multinomial, constraints

from ..constraints.bijections import Bijection
from ..constraints.membership import contains, in_range
from ..constraints.supports import bounds, declared_support, elementary, has_own_check

_COUNTS_WITH_A_TOTAL = (Multinomial, DirichletMultinomial)
_FLAG = constraints.integer_interval(0, 1)
_MIXTURES = (ZeroInflatedDistribution, MixtureSameFamily)


@dataclass(frozen=True)
class Lattice:
    """The values that each element of a discrete site may take.

    Attributes:
        dtype: Of the values that the model is given.
        low: The least, or else one that is likely to be valid.
        size: How many there were when the model was first run, if finitely many.
        may_grow: Whether other latents may change ``low`` and ``size``.
        row: For counts with a fixed total, how many share it. Otherwise 1.
        has_gaps: Whether it is a count from 0 whose prior may have modes far apart.
    """

    dtype: torch.dtype
    low: int
    size: int | None
    may_grow: bool = False
    row: int = 1
    has_gaps: bool = False

    @classmethod
    def of(cls, fn: Any) -> "Lattice":
        """The lattice of a distribution.

        It raises NotImplementedError for a support that is not a range of integers.
        """
        support, example = _support(fn), fn.sample()
        dtype = example.dtype
        if isinstance(fn, _COUNTS_WITH_A_TOTAL):
            return cls(dtype, 0, None, row=fn.event_shape[-1])
        if support is constraints.one_hot:
            return cls(dtype, 0, fn.event_shape[-1])
        lower, upper = limits = bounds(support)
        if limits == (None, None) and support is not pyro_constraints.integer:
            # A user's check picks among all integers, unless the values are not whole.
            if not has_own_check(support) or (example != example.long()).any():
                raise NotImplementedError
            if example.is_floating_point() and torch.as_tensor(support.check(example + 0.5)).any():
                raise NotImplementedError
            return cls(dtype, int(example.min()), None)
        low = 0 if lower is None else int(torch.as_tensor(lower).min())
        top = math.inf if lower is None or upper is None else float(torch.as_tensor(upper).max())
        size = int(top) - low + 1 if math.isfinite(top) else None
        may_grow = any(isinstance(limit, Tensor) for limit in limits)
        has_gaps = isinstance(fn, _MIXTURES) and isinstance(lower, int) and lower == 0
        return cls(dtype, low, size, may_grow, has_gaps=has_gaps)

    def bijection(self, fn: Any) -> Bijection:
        support = _support(fn)
        if isinstance(fn, _COUNTS_WITH_A_TOTAL):
            return _Counts(self.dtype, fn.total_count)
        if support is constraints.one_hot:
            return _OneHot(self.dtype, fn.event_shape[-1])
        return _Integers(self.dtype, support, self.low)


def _support(fn: Any) -> Any:
    """A distribution's support. A mixture has its components', if they share one."""
    if isinstance(fn, MixtureSameFamily):
        shared = _support(fn.component_distribution)
        if any(isinstance(limit, Tensor) for limit in bounds(shared)):
            raise NotImplementedError
        return shared
    support = elementary(declared_support(fn))
    return _FLAG if isinstance(support, type(constraints.boolean)) else support


class _Discrete(Bijection):
    """The bijection of a discrete site.

    The log Jacobian is 0 on the support. Off it, it is -inf and the value a valid one.
    """

    def __init__(self, dtype: torch.dtype, limit: Any) -> None:
        self.dtype, self.limit = dtype, limit

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value, inside = self._valid(free.detach())
        return value.to(self.dtype), torch.where(inside, 0.0, -math.inf)

    def reaches(self, value: Tensor, free: Tensor) -> Tensor:
        valid, inside = self._valid(free)
        return inside.all() & (valid == value).all()

    def _valid(self, free: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class _Integers(_Discrete):
    def __init__(self, dtype: torch.dtype, limit: Any, low: int) -> None:
        super().__init__(dtype, limit)
        self.low = low

    def _valid(self, free: Tensor) -> tuple[Tensor, Tensor]:
        inside = in_range(self.limit, free) & (free.abs() < math.inf)
        edge = next((bound for bound in bounds(self.limit) if bound is not None), self.low)
        if has_own_check(self.limit):
            inside = inside & contains(self.limit, torch.where(inside, free, edge).to(self.dtype))
        return torch.where(inside, free, edge), inside


class _OneHot(_Discrete):
    def _valid(self, free: Tensor) -> tuple[Tensor, Tensor]:
        inside = in_range(constraints.integer_interval(0, self.limit - 1), free)
        index = torch.where(inside, free, 0)
        return index.unsqueeze(-1) == torch.arange(self.limit, device=free.device), inside

    def inverse(self, value: Tensor) -> Tensor:
        return (value * torch.arange(self.limit, device=value.device)).sum(-1)

    def free_shape(self, shape: torch.Size) -> torch.Size:
        return shape[:-1]


class _Counts(_Discrete):
    def _valid(self, free: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.as_tensor(self.limit, device=free.device).unsqueeze(-1)
        whole = in_range(constraints.nonnegative_integer, free).all(-1, keepdim=True)
        inside = whole & (free.sum(-1, keepdim=True) == total)
        all_first = total * (torch.arange(free.shape[-1], device=free.device) == 0)
        return torch.where(inside, free, all_first), inside
