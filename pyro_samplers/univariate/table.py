"""A distribution on the line as a fine histogram, made from its density or its quantiles."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_CDF_ERROR = 1e-7
_MOST_CELLS = 1 << 20
_OFFSETS = np.geomspace(1e-12, 1e18, 7000)  # 1% apart
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(3)

ArrayFunction = Callable[[np.ndarray], np.ndarray]


class Table(NamedTuple):
    """A histogram: a constant density between neighbouring ``edges``, whose CDF is ``levels``."""

    edges: Tensor
    levels: Tensor
    log_heights: Tensor

    @staticmethod
    def of(edges: np.ndarray, masses: np.ndarray) -> Table:
        levels = np.concatenate([[0.0], np.cumsum(masses)])
        with np.errstate(divide="ignore"):
            log_heights = np.log(masses / levels[-1]) - np.log(np.diff(edges))
        return Table(*map(torch.from_numpy, (edges, levels / levels[-1], log_heights)))

    def quantile(self, level: Tensor) -> Tensor:
        return _interpolate(level, self.levels, self.edges)

    def cdf(self, x: Tensor) -> Tensor:
        return _interpolate(x, self.edges, self.levels)

    def log_density(self, x: Tensor) -> Tensor:
        inside = (self.edges[0] <= x) & (x <= self.edges[-1])
        heights = self.log_heights[_cell(x.reshape(-1), self.edges)].reshape(x.shape)
        return torch.where(inside, heights, -math.inf)


def _cell(x: Tensor, edges: Tensor) -> Tensor:
    """Find each point's cell by bisection, as ``searchsorted`` compiles only for short tables."""
    cell, last = torch.zeros_like(x, dtype=torch.long), len(edges) - 2
    for bit in reversed(range(last.bit_length())):
        further = (cell + 2**bit).clamp(max=last)
        cell = torch.where(edges[further] <= x, further, cell)
    return cell


def _interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    cell = _cell(x.reshape(-1), xs)
    share = (x.reshape(-1) - xs[cell]) / (xs[cell + 1] - xs[cell]).clamp(min=1e-300)
    return (ys[cell] + share.clamp(0, 1) * (ys[cell + 1] - ys[cell])).reshape(x.shape)


def from_quantile(quantile: ArrayFunction) -> tuple[Table | None, float, float]:
    """Tabulate a quantile function, and find its least and greatest values.

    There is no table if a point has mass.
    """
    levels = np.unique(1 / (1 + np.exp(-np.linspace(-36, 36, 1 << 16))))
    points = quantile(levels)
    # In single precision the outermost levels round to 0 and 1.
    kept = np.isfinite(points) | (np.minimum(levels, 1 - levels) > 1e-7)
    levels, points = levels[kept], points[kept]
    if not np.isfinite(points).all() or (np.diff(points) < -1e-6 * np.abs(points[1:])).any():
        raise ValueError("quantile must be finite on (0, 1), and must never decrease.")
    edges, first = np.unique(np.maximum.accumulate(points), return_index=True)
    is_atom = levels[np.append(first[1:], len(levels)) - 1] - levels[first] > 1e-4
    table = None if is_atom.any() else Table.of(edges, np.diff(levels[first]))
    return table, edges[0], edges[-1]


def from_log_density(log_density: ArrayFunction, low: float, high: float, centre: float) -> Table:
    """Tabulate a density, by halving each cell until its halves have nearly equal mass."""
    grids = [centre - _OFFSETS, [centre], centre + _OFFSETS]
    if math.isfinite(high - low):
        grids.append(np.linspace(low, high, 4097))
    edges = np.concatenate([*grids, [low, high]])
    edges = np.unique(edges[(low <= edges) & (edges <= high) & np.isfinite(edges)])
    left, right = edges[:-1], edges[1:]
    halves = _log_halves(log_density, left, right)
    while True:
        if not -math.inf < halves.max() < math.inf:
            raise ValueError(
                "The density is zero wherever it was tried. Give a centre near its mass."
                if halves.max() < 0
                else "The density overflows or has no finite mass. Give log_density, or bounds."
            )
        masses = np.exp(halves - halves.max())
        uneven = np.abs(masses[0] - masses[1]) > 2 * _CDF_ERROR * masses.sum()
        uneven |= masses.sum(0) > 1e-3 * masses.sum()  # it may hide a peak at its middle
        uneven &= right - left > 64 * np.spacing(np.maximum(np.abs(left), np.abs(right)))
        if not uneven.any():
            break
        if len(left) > _MOST_CELLS:
            raise ValueError("The density is too rough to tabulate.")
        middle = left[uneven] / 2 + right[uneven] / 2
        new = np.append(left[uneven], middle), np.append(middle, right[uneven])
        halves = np.hstack([halves[:, ~uneven], _log_halves(log_density, *new)])
        left, right = np.append(left[~uneven], new[0]), np.append(right[~uneven], new[1])
    order = np.argsort(left)
    edges, masses = np.append(left[order], right.max()), masses.sum(0)[order]
    _check_mass(masses / masses.sum(), low, high)
    first, last = np.flatnonzero(masses)[[0, -1]]
    return Table.of(edges[first : last + 2], masses[first : last + 1])


def _log_halves(log_density: ArrayFunction, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The log mass in each half of each cell, by Gauss-Legendre quadrature."""
    quarter = (right - left) / 4
    nodes = left + quarter * (np.array([1, 3])[:, None, None] + _NODES[:, None])
    logs = log_density(nodes.ravel()).reshape(nodes.shape)
    # In a very narrow cell a node may round to a bound, where the density may have a pole.
    logs = np.where(np.isnan(logs) | (nodes <= left) | (nodes >= right), -math.inf, logs)
    return np.logaddexp.reduce(logs + np.log(_WEIGHTS[:, None] * quarter), axis=1)


def _check_mass(shares: np.ndarray, low: float, high: float) -> None:
    for bound, outermost in (low, shares[:100]), (high, shares[-100:]):
        if math.isinf(bound) and outermost.sum() > _CDF_ERROR:
            raise ValueError(
                f"The density falls off too slowly towards {bound} to have a finite mass. "
                "Give low and high."
            )
    if shares.max() > 0.01:
        raise ValueError("The density is too narrow for float64. Shift or scale its argument.")


def on_arrays(function: Callable[[Any], Any], trial: np.ndarray) -> tuple[ArrayFunction, bool]:
    """Adapt a function of tensors, of arrays or of one float. Also says if it stays in torch."""

    def of_number(x: float) -> float:
        try:
            return float(function(x))
        except (ArithmeticError, ValueError):  # where NumPy gives NaN
            return math.nan

    def quietly(call: Callable[[np.ndarray], Any]) -> ArrayFunction:
        def quiet(x: np.ndarray) -> np.ndarray:
            with warnings.catch_warnings(), torch.no_grad():
                warnings.simplefilter("ignore")
                return np.asarray(call(x), dtype=np.float64).reshape(x.shape)

        return quiet

    def of_tensor(x: np.ndarray) -> np.ndarray:
        return function(torch.tensor(x)).numpy(force=True)

    for call in of_tensor, function:
        try:
            quietly(call)(trial)
        except Exception:  # a real fault recurs below
            continue
        return quietly(call), call is of_tensor
    float(function(float(trial[0])))
    return quietly(lambda x: [of_number(number) for number in x.ravel().tolist()]), False
