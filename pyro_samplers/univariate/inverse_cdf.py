"""Inverse-CDF sampling: F⁻¹(u) for uniform u has the distribution F."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from ..target import as_tensor
from .bounds import checked_bounds, inner_point
from .table import ArrayFunction, Table, from_log_density, from_quantile, on_arrays

Function = Callable[[Any], Any]


class InverseCDF(TorchDistribution):
    """A distribution on the line, from its quantile function or an unnormalised density.

    Its draws are float64, and it serves as a proposal as any distribution does. The function may
    take tensors, NumPy arrays or one float. A density is tabulated until the error in the CDF is
    about 1e-7, and ``log_prob`` is that of the table.

    Args:
        quantile: F⁻¹ on (0, 1). Draws come from the function itself.
        density: Or the density, up to a factor. NaN counts as zero.
        log_density: Or its logarithm, which cannot underflow.
        low, high: The bounds of a density.
        centre: A point near the mass of a density. The first grid is 1% of the distance from here
            apart, and can miss a peak that is much narrower.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(
        self,
        quantile: Function | None = None,
        *,
        density: Function | None = None,
        log_density: Function | None = None,
        low: float = -math.inf,
        high: float = math.inf,
        centre: float | None = None,
    ) -> None:
        given = [part for part in (quantile, density, log_density) if part is not None]
        if len(given) != 1 or not callable(given[0]):
            raise ValueError("Give one function: quantile, density or log_density.")
        low, high = checked_bounds(low, high)
        self._quantile, self._in_torch = quantile, True
        self._table: Table | None
        if quantile is not None:
            if math.isfinite(low) or math.isfinite(high) or centre is not None:
                raise ValueError("low, high and centre go with a density, not with quantile.")
            function, self._in_torch = on_arrays(quantile, np.array([0.3, 0.6]))
            self._table, low, high = from_quantile(function)
            low, high = _limit(function, 0.0, low), _limit(function, 1.0, high)
        else:
            inner = inner_point(low, high)
            if centre is None:
                centre = min(max(0.0, low), high)
            elif not (low <= float(centre) <= high and math.isfinite(centre)):
                raise ValueError(f"centre={centre} is not between {low} and {high}.")
            function, _ = on_arrays(given[0], np.array([inner, inner]))
            logs = function if density is None else lambda x: _logarithm(function(x))
            self._table = from_log_density(logs, low, high, float(centre))
        self._bounds = float(low), float(high)
        super().__init__(validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:  # type: ignore[override]
        low, high = self._bounds
        if math.isinf(low):
            return constraints.real if math.isinf(high) else constraints.less_than(high)
        return (
            constraints.greater_than(low) if math.isinf(high) else constraints.interval(low, high)
        )

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> InverseCDF:  # type: ignore[override]
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        return self.icdf(torch.rand(shape, dtype=torch.float64).clamp(min=2**-54))

    def icdf(self, value: Any) -> Tensor:
        level = as_tensor(value, dtype=torch.float64)
        if self._quantile is None:
            return self._tabulated().quantile(level)
        if self._in_torch:
            return self._quantile(level.reshape(-1)).double().reshape(level.shape)
        function, _ = on_arrays(self._quantile, np.array([0.3, 0.6]))
        return torch.tensor(function(level.numpy(force=True).ravel())).reshape(level.shape)

    def cdf(self, value: Any) -> Tensor:
        return self._tabulated().cdf(self._broadcast(value))

    def log_prob(self, value: Any) -> Tensor:
        return self._tabulated().log_density(self._broadcast(value))

    def _broadcast(self, value: Any) -> Tensor:
        x = as_tensor(value, dtype=torch.float64)
        return x.expand(torch.broadcast_shapes(x.shape, self.batch_shape))

    def _tabulated(self) -> Table:
        if self._table is None:
            raise ValueError(
                "This quantile function is flat in places, so some points have mass and there is "
                "no density. It can be sampled, but cannot serve as a proposal."
            )
        return self._table


def _limit(quantile: ArrayFunction, level: float, nearest: float) -> float:
    """Find the end of the support, which is infinite unless the function gives it."""
    endless = math.copysign(math.inf, level - 0.5)
    try:
        end = quantile(np.array([level, 0.5]))[0]
    except (ArithmeticError, ValueError):
        return endless
    return endless if math.isnan(end) else max(end, nearest) if level else min(end, nearest)


def _logarithm(densities: np.ndarray) -> np.ndarray:
    if (densities < 0).any():
        raise ValueError(
            "density is negative in places. Give low and high, or pass a logarithm as log_density."
        )
    with np.errstate(divide="ignore"):
        return np.log(densities)
