"""ArviZ's ESS and R-hat for every element of some draws. ``mixing`` has quicker, rougher ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Elements = dict[str, np.ndarray]  # "theta[0]" -> (chain, draw)


def elements(draws: Mapping[str, Tensor]) -> Elements:
    """Split sites of shape (chain, draw, ...) into scalars."""
    found = {}
    for name, value in draws.items():
        array = value.numpy(force=True)
        for index in np.ndindex(array.shape[2:]):
            label = f"{name}[{', '.join(map(str, index))}]" if index else name
            found[label] = array[(..., *index)]
    return found


def varies(values: np.ndarray) -> bool:
    """Not if only by rounding, as the diagonal of a correlation matrix does."""
    rounding = 8 * np.finfo(values.dtype).eps if values.dtype.kind == "f" else 0
    low, high = float(values.min()), float(values.max())
    return high - low > rounding * max(abs(low), abs(high))


def effective_sizes(series: list[np.ndarray], method: str = "bulk") -> np.ndarray:
    """A series that never moved is worth one draw, where ArviZ would count them all."""
    moved = [values.min() < values.max() for values in series]
    return np.where(moved, np.nan_to_num(_by_arviz("ess", series, method=method), nan=1), 1)


def smallest_ess(draws: Mapping[str, Tensor]) -> float:
    """The bulk ESS of the worst element that is not a constant."""
    series = _varying(draws)
    return float(effective_sizes(series).min()) if series else 1.0


def largest_r_hat(draws: Mapping[str, Tensor]) -> float:
    """A lone chain is compared between its halves."""
    if len(next(iter(draws.values()))) == 1:
        draws = {n: torch.cat(x[:, x.shape[1] % 2 :].chunk(2, 1)) for n, x in draws.items()}
    series = _varying(draws)
    return float(np.fmax.reduce(_by_arviz("rhat", series))) if series else np.nan


def _varying(draws: Mapping[str, Tensor]) -> list[np.ndarray]:
    return [values for values in elements(draws).values() if varies(values)]


def _by_arviz(statistic: str, series: list[np.ndarray], **options: Any) -> np.ndarray:
    # Imported here because together they take seconds.
    import arviz
    import xarray

    values = np.stack(series, axis=-1, dtype=float)
    dataset = xarray.Dataset({"x": (("chain", "draw", "element"), values)})
    with np.errstate(all="ignore"):
        return getattr(arviz, statistic)(dataset, **options)["x"].values
