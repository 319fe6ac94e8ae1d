"""The ESS and R-hat of named draws, each of shape (chain, draw, ...)."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from .estimator import Estimator, estimate

Elements = dict[str, np.ndarray]  # "theta[0]" -> (chain, draw)


def elements(draws: Mapping[str, Tensor]) -> Elements:
    """Split sites into scalars."""
    found = {}
    for name, value in draws.items():
        array = value.numpy(force=True)
        for index in np.ndindex(array.shape[2:]):
            label = f"{name}[{', '.join(map(str, index))}]" if index else name
            found[label] = array[(..., *index)]
    return found


def as_columns(value: Tensor) -> np.ndarray:
    """A site's draws in the shape (chain, draw, element)."""
    value = value.float() if value.dtype is torch.bfloat16 else value  # which NumPy lacks
    return value.numpy(force=True).reshape(*value.shape[:2], value.shape[2:].numel())


@np.errstate(invalid="ignore")
def varies(values: np.ndarray) -> np.ndarray:
    """Whether each element varies by more than the rounding that a correlation's diagonal shows."""
    rounding = 8 * np.finfo(values.dtype).eps if values.dtype.kind == "f" else 0
    low, high = values.min((0, 1)).astype(float), values.max((0, 1)).astype(float)
    return (high - low > rounding * np.maximum(abs(low), abs(high))) | np.isinf(high - low)


def of_varying(value: Tensor, *statistics: Callable[[Estimator], np.ndarray]) -> np.ndarray:
    """A row of each statistic over a site's elements, with NaN for the constant ones."""
    columns = as_columns(value)
    return np.where(varies(columns), estimate(columns, *statistics), math.nan)


def smallest_ess(draws: Mapping[str, Tensor]) -> float:
    """The bulk ESS of the worst element that is not a constant, or 1 if there is none."""
    return float(np.nan_to_num(np.fmin.reduce(_of_all(draws, Estimator.bulk_ess)), nan=1))


def largest_r_hat(draws: Mapping[str, Tensor]) -> float:
    """The R-hat of the worst element. A lone chain is compared between its halves."""
    return float(np.fmax.reduce(_of_all(draws, Estimator.r_hat)))


def _of_all(
    draws: Mapping[str, Tensor], statistic: Callable[[Estimator], np.ndarray]
) -> np.ndarray:
    return np.concatenate([[math.nan], *(of_varying(x, statistic)[0] for x in draws.values())])
