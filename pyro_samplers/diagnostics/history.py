"""What a chain keeps of its draws, to be judged by."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..chains.chain import Trace
from ..target import Layout
from ..transitions import Stats

_MOST_CELLS = 2**18
_ROW_LIMITS = 128, 2048  # for the largest and the smallest models; over half as many are kept
_FEW_COLUMNS = 32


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
        """``start`` is the number of the first new draw."""
        most = min(max(_MOST_CELLS // len(self.columns), _ROW_LIMITS[0]), _ROW_LIMITS[1])
        if len(self.kept(start + len(positions))) > most:
            halved = self._replace(stride=2 * self.stride, blocks=(self.rows(start)[::2].copy(),))
            return halved.added(positions, start)
        new = positions[(self.first - start) % self.stride :: self.stride].take(self.columns, 1)
        return self._replace(blocks=(*self.blocks, new)) if len(new) else self


class History:
    """One chain's statistics for every draw, and a bounded, evenly spaced sample of positions.

    Attributes:
        sites: The name of each coordinate's site.
        subsamples: The first has every coordinate. Where that leaves room for few draws, a second
            has more draws of a few from each site, since the slow sites are often small.
    """

    def __init__(self, layout: Layout) -> None:
        spans = [range(span.start, span.stop) for span in layout.spans.values()]
        self.sites = np.repeat(np.array(list(layout.spans), dtype=object), list(map(len, spans)))
        self.count = 0
        self.subsamples = [Subsample(np.arange(layout.size))]
        if layout.size * _ROW_LIMITS[1] > _MOST_CELLS:
            share = max(_FEW_COLUMNS // len(spans), 1)
            few = [column for span in spans for column in span[:: len(span) // share + 1]]
            self.subsamples += [Subsample(np.array(few))] if len(few) < layout.size else []
        self._statistics: list[np.ndarray] = []

    def add(self, trace: Trace) -> None:
        positions = trace.states.position
        self.subsamples = [each.added(positions, self.count) for each in self.subsamples]
        self._statistics.append(np.stack([trace.states.log_density, *trace.stats]))
        self.count += len(positions)

    def truncate(self, count: int) -> None:
        """Forget draws that were made ahead and not used."""
        if count < self.count:
            self.subsamples = [s._replace(blocks=(s.rows(count),)) for s in self.subsamples]
            self._statistics = [np.concatenate(self._statistics, axis=1)[:, :count]]
            self.count = count

    def copy(self) -> History:
        twin = copy.copy(self)
        twin._statistics = self._statistics[:]
        return twin

    def record(self) -> dict[str, Any]:
        """As tensors and plain values, under names that checkpoints rely on."""
        log_density, stats = self.statistics(self.count)
        named = {"log_density": log_density, **stats._asdict()}
        whole, *others = [
            {
                "first": each.first,
                "stride": each.stride,
                "columns": each.columns.tolist(),
                "positions": torch.tensor(each.rows(self.count), device="cpu"),
            }
            for each in self.subsamples
        ]
        statistics = {name: torch.tensor(x, device="cpu") for name, x in named.items()}
        return whole | {"count": self.count, "others": others, "statistics": statistics}

    @staticmethod
    def from_record(record: Mapping[str, Any], layout: Layout) -> History:
        history, stored = History(layout), record["statistics"]
        history.count = record["count"]
        history.subsamples = [
            Subsample(
                np.array(s["columns"]), s.get("first", 0), s["stride"], (s["positions"].numpy(),)
            )
            for s in (record, *record.get("others", ()))
        ]
        if len(record["columns"]) < layout.size:  # whole positions are kept from here on
            history.subsamples.insert(0, Subsample(np.arange(layout.size), history.count))
        absent = np.zeros(history.count)
        history._statistics = [
            np.stack([stored.get(n, absent) for n in ("log_density", *Stats._fields)])
        ]
        return history

    def kept(self, count: int) -> range:
        """The numbers of the draws, among the first ``count``, whose whole positions are kept."""
        return self.subsamples[0].kept(count)

    def positions(self, count: int) -> np.ndarray:
        """The position of each of those draws, in a row."""
        return self.subsamples[0].rows(count)

    def statistics(self, count: int) -> tuple[np.ndarray, Stats]:
        """The log density and the other statistics of the first ``count`` draws."""
        empty = np.empty((1 + len(Stats._fields), 0))
        log_density, *stats = np.concatenate([empty, *self._statistics], axis=1)[:, :count]
        return log_density, Stats(*stats)
