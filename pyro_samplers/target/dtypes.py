"""Gives draws their sites' own dtypes, or float64 where that rounding would distort them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .layout import Layout

_MOST_ROWS = 400  # that are searched for crowding
_NEIGHBOURS = 8  # in order of value, over which the density of draws is taken
_MOST_SHARE = 0.01  # of the draws, that may be rounded to one float
_NOISE = 1e-14  # relative, below which two float64 values count as one
LARGEST = float(np.finfo(np.float64).max)  #: stands for a value that overflows even float64


class DrawDtypes:
    """The dtype of each site's draws.

    It learns from flat float64 values, of shape (..., size), which sites need to stay that wide.

    One does if it leaves its dtype's range, if it is a whole number that the dtype cannot hold, or
    if the dtype's floats lie so far apart that many different draws would become one.
    """

    def __init__(self, layout: Layout, discrete: Collection[str] = ()) -> None:
        self.layout, self.wide = layout, set[str]()
        self._narrow = [name for name, dtype in layout.dtypes.items() if dtype != torch.float64]
        # For each column: the spacing of floats at 1, and the least and greatest magnitudes.
        self._limits = np.tile([[0.0], [0.0], [np.inf]], layout.size)
        self._may_crowd = np.zeros(layout.size, dtype=bool)
        for name in self._narrow:
            span, shape = layout.spans[name], layout.shapes[name]
            info = torch.finfo(layout.dtypes[name])
            largest = 2 / info.eps if name in discrete else info.max
            self._limits[:, span] = [[info.eps], [0 if name in discrete else info.tiny], [largest]]
            self._may_crowd[span] = name not in discrete
            if len(shape) > 1 and shape[-1] == shape[-2] > 1:  # a correlation's diagonal hugs 1
                self._may_crowd[span].reshape(-1, shape[-1] ** 2)[:, :: shape[-1] + 1] = False
        self._recent, self._seen, self._judged = np.empty((0, layout.size)), 0, 0

    def note(self, values: np.ndarray) -> None:
        """Take in more draws of the posterior. A site that is wide stays so."""
        if not self._narrow or not values.size:
            return
        self.wide |= self._out_of_range(values)
        count = values.size // self.layout.size
        rows = np.linspace(0, count - 1, min(count, _MOST_ROWS)).astype(int)
        picked = values[np.unravel_index(rows, values.shape[:-1])]
        self._seen += count
        if len(self._recent) < _MOST_ROWS:
            self._recent = np.concatenate([self._recent, picked])
        if self._seen >= 2 * self._judged:  # so that a stream of single draws stays cheap
            self.wide |= self._sites_of(
                _crowded(self._without_largest_shares(self._recent), self._limits[0])
                & self._may_crowd
            )
            self._recent, self._judged = self._recent[-_MOST_ROWS // 2 :], self._seen

    def split(self, values: np.ndarray) -> dict[str, Tensor]:
        """A new tensor for each site, on the CPU, with the leading dimensions of ``values``."""
        wide, sites = self.wide | self._out_of_range(values), {}
        for name, span in self.layout.spans.items():
            exact = torch.from_numpy(values[..., span])
            if name in wide or name not in self._narrow:
                site = exact.clamp(-LARGEST, LARGEST)
            else:
                site = exact.to(self.layout.dtypes[name])
                self._keep_below_one(site, exact, span)
            sites[name] = site.contiguous().reshape(*values.shape[:-1], *self.layout.shapes[name])
        return sites

    def _without_largest_shares(self, rows: np.ndarray) -> np.ndarray:
        """A simplex's share that crowds near 1 loses nothing, as the others tell the rest."""
        rows = rows.copy()
        for name in self._narrow:
            if (length := math.prod(self.layout.shapes[name][-1:])) > 1:
                site = rows[:, self.layout.spans[name]]
                if (site >= 0).all() and np.allclose(site.reshape(-1, length).sum(1), 1):
                    site[site > 0.75] = np.nan
        return rows

    def _keep_below_one(self, rounded: Tensor, exact: Tensor, span: slice) -> None:
        """Keep inside its support a probability that is now and then within rounding of 1."""
        if (at_one := rounded.abs() == 1).any():
            at_one &= (exact.abs() < 1) & torch.from_numpy(self._may_crowd[span])
            rounded[at_one] *= 1 - torch.finfo(rounded.dtype).eps / 2

    def _out_of_range(self, values: np.ndarray) -> set[str]:
        if not self._narrow or not values.size:
            return set()
        _, tiny, largest = self._limits
        axes = tuple(range(values.ndim - 1))
        low, high = np.fmin.reduce(values, axes), np.fmax.reduce(values, axes)
        nearest, farthest = np.maximum(low, -high), np.maximum(high, -low)
        vanishes = ((nearest > 0) & (nearest < tiny / 2)) | ((farthest > 0) & (farthest < tiny / 2))
        return self._sites_of(vanishes | (farthest > largest))

    def _sites_of(self, columns: np.ndarray) -> set[str]:
        spans = self.layout.spans
        return {n for n in self._narrow if columns[spans[n]].any()} if columns.any() else set()


def narrowed(
    sites: Mapping[str, Tensor], dtypes: Mapping[str, Any], leading: int
) -> dict[str, Tensor]:
    """Draws in the given dtypes, except those that need float64."""
    found = {}
    for name, draws in sites.items():
        rule = DrawDtypes(Layout({name: draws.shape[leading:]}, dtypes))
        values = draws.double().reshape(*draws.shape[:leading], rule.layout.size).numpy(force=True)
        rule.note(values)
        found[name] = rule.split(values)[name].to(draws.device)
    return found


@np.errstate(all="ignore")
def _crowded(rows: np.ndarray, eps: np.ndarray) -> np.ndarray:
    """Whether rounding would merge too many of each column's values.

    Repeats, as after a rejection, count once.
    """
    ordered = np.sort(rows.T)
    is_repeat = np.diff(ordered) <= _NOISE * np.abs(ordered[:, 1:])
    ordered[:, 1:][is_repeat] = np.nan
    ordered.sort()
    counts = np.isfinite(ordered).sum(1, keepdims=True)
    reach = np.clip(counts - 1, 1, _NEIGHBOURS)
    later = np.arange(len(rows)) + reach
    spans = np.take_along_axis(ordered, later.clip(max=len(rows) - 1), 1) - ordered
    spacing = np.ldexp(eps[:, None] / 2, np.frexp(ordered)[1])
    is_dense = (later < counts) & (reach * spacing > _MOST_SHARE * counts * spans)
    crowded = (is_dense & (ordered != 0)).any(1)
    # Values that were computed in the narrow dtype have nothing more to lose.
    crowded[crowded] = (ordered[crowded] % spacing[crowded] > 0).any(1)
    return crowded
