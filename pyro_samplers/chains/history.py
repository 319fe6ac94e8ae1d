"""What a chain keeps of its draws, to be judged by."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..target import Layout
from ..transitions import Stats

_MOST_CELLS = 2**18
_ROW_LIMITS = 128, 2048  # for the largest and the smallest models; over half as many are kept
_FEW_COLUMNS = 32


class Trace(NamedTuple):
    """Draws, one in each row. The fields of both parts are NumPy arrays."""

    states: Any  # a State
    stats: Any  # a Stats


class Subsample(NamedTuple):
    """Some coordinates of every ``stride``-th draw. The stride doubles as the draws grow."""

    columns: np.ndarray
    first: int = 0
    stride: int = 1
    blocks: tuple[np.ndarray, ...] = ()

    def kept(self, count: int) -> range:
        return range(self.first, count, self.stride)

    def rows(self, count: int) -> np.ndarray:
        empty = np.empty((0, len(self.columns)))
        return np.concatenate([empty, *self.blocks])[: len(self.kept(count))]

    def added(self, positions: np.ndarray, start: int) -> Subsample:
        """The subsample with more draws, of which the first has the number ``start``."""
        most = min(max(_MOST_CELLS // len(self.columns), _ROW_LIMITS[0]), _ROW_LIMITS[1])
        if len(self.kept(start + len(positions))) > most:
            halved = self._replace(stride=2 * self.stride, blocks=(self.rows(start)[::2].copy(),))
            return halved.added(positions, start)
        new = positions[(self.first - start) % self.stride :: self.stride].take(self.columns, 1)
        return self._replace(blocks=(*self.blocks, new)) if len(new) else self


class History(NamedTuple):
    """One chain's statistics for every draw, and a bounded, evenly spaced sample of positions.

    Attributes:
        sites: The name of each coordinate's site.
        subsamples: The first has every coordinate. Where that leaves room for few draws, a second
            has more draws of a few from each site, since the slow sites are often small.
        blocks: The statistics, with a row for the log density and for each field of ``Stats``.
    """

    sites: np.ndarray
    subsamples: tuple[Subsample, ...] = ()
    blocks: tuple[np.ndarray, ...] = ()
    length: int = 0

    @staticmethod
    def empty(layout: Layout) -> History:
        spans = [range(span.start, span.stop) for span in layout.spans.values()]
        sites = np.repeat(np.array(list(layout.spans), dtype=object), list(map(len, spans)))
        subsamples = [Subsample(np.arange(layout.size))]
        if layout.size * _ROW_LIMITS[1] > _MOST_CELLS:
            share = max(_FEW_COLUMNS // len(spans), 1)
            few = [column for span in spans for column in span[:: len(span) // share + 1]]
            subsamples += [Subsample(np.array(few))] if len(few) < layout.size else []
        return History(sites, tuple(subsamples))

    def added(self, trace: Trace) -> History:
        positions = trace.states.position
        subsamples = tuple(each.added(positions, self.length) for each in self.subsamples)
        blocks = *self.blocks, np.stack([trace.states.log_density, *trace.stats])
        return History(self.sites, subsamples, blocks, self.length + len(positions))

    def truncated(self, count: int) -> History:
        """The history without the draws that were made ahead and not used."""
        if count >= self.length:
            return self
        subsamples = tuple(each._replace(blocks=(each.rows(count),)) for each in self.subsamples)
        blocks = (np.concatenate(self.blocks, axis=1)[:, :count],)
        return History(self.sites, subsamples, blocks, count)

    def record(self) -> dict[str, Any]:
        """The history as tensors and plain values, under names that checkpoints rely on."""
        log_density, stats = self.statistics(self.length)
        named = {"log_density": log_density, **stats._asdict()}
        whole, *others = [
            {
                "first": each.first,
                "stride": each.stride,
                "columns": each.columns.tolist(),
                "positions": torch.tensor(each.rows(self.length), device="cpu"),
            }
            for each in self.subsamples
        ]
        statistics = {name: torch.tensor(x, device="cpu") for name, x in named.items()}
        return whole | {"count": self.length, "others": others, "statistics": statistics}

    @staticmethod
    def from_record(record: Mapping[str, Any], layout: Layout) -> History:
        count, stored = record["count"], record["statistics"]
        subsamples = [
            Subsample(
                np.array(s["columns"]), s.get("first", 0), s["stride"], (s["positions"].numpy(),)
            )
            for s in (record, *record.get("others", ()))
        ]
        if len(record["columns"]) < layout.size:  # whole positions are kept from here on
            subsamples.insert(0, Subsample(np.arange(layout.size), count))
        block = np.stack([stored.get(n, np.zeros(count)) for n in ("log_density", *Stats._fields)])
        return History(History.empty(layout).sites, tuple(subsamples), (block,), count)

    def kept(self, count: int) -> range:
        """The numbers of the draws, among the first ``count``, whose whole positions are kept."""
        return self.subsamples[0].kept(count)

    def positions(self, count: int) -> np.ndarray:
        """The position of each of those draws, in a row."""
        return self.subsamples[0].rows(count)

    def statistics(self, count: int) -> tuple[np.ndarray, Stats]:
        """The log density and the other statistics of the first ``count`` draws."""
        empty = np.empty((1 + len(Stats._fields), 0))
        log_density, *stats = np.concatenate([empty, *self.blocks], axis=1)[:, :count]
        return log_density, Stats(*stats)
