"""What a chain keeps of its draws, to be judged by."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..chains.chain import Trace
from ..target import Layout
from ..transitions import Stats

_MOST_CELLS = 2**19
_ROW_LIMITS = 128, 2048  # for the largest and the smallest models; over half as many are kept


class History:
    """One chain's statistics for every draw, and a bounded, evenly spaced sample of positions."""

    def __init__(self, layout: Layout) -> None:
        sizes = [span.stop - span.start for span in layout.spans.values()]
        #: The name of each coordinate's site.
        self.sites = np.repeat(np.array(list(layout.spans), dtype=object), sizes)
        self.count, self._first, self._stride = 0, 0, 1
        self._most_rows = int(np.clip(_MOST_CELLS // layout.size, *_ROW_LIMITS))
        self._positions = [np.empty((0, layout.size))]
        self._statistics: list[np.ndarray] = []

    def add(self, trace: Trace) -> None:
        start, self.count = self.count, self.count + len(trace.states.position)
        while len(self.kept(self.count)) > self._most_rows:
            self._positions = [np.concatenate(self._positions)[::2].copy()]
            self._stride *= 2
        skipped = (self._first - start) % self._stride
        self._positions.append(trace.states.position[skipped :: self._stride].copy())
        self._statistics.append(np.stack([trace.states.log_density, *trace.stats]))

    def truncate(self, count: int) -> None:
        """Forget draws that were made ahead and not used."""
        if count < self.count:
            self._positions = [self.positions(count)]
            self._statistics = [np.concatenate(self._statistics, axis=1)[:, :count]]
            self.count = count

    def copy(self) -> History:
        twin = copy.copy(self)
        twin._positions, twin._statistics = self._positions[:], self._statistics[:]
        return twin

    def record(self) -> dict[str, Any]:
        """As tensors and plain values, under names that checkpoints rely on."""
        log_density, stats = self.statistics(self.count)
        named = {"log_density": log_density, **stats._asdict()}
        return {
            "count": self.count,
            "stride": self._stride,
            "first": self._first,
            "positions": torch.tensor(self.positions(self.count), device="cpu"),
            "statistics": {name: torch.tensor(x, device="cpu") for name, x in named.items()},
        }

    @staticmethod
    def from_record(record: Mapping[str, Any], layout: Layout) -> History:
        history, stored = History(layout), record["statistics"]
        history.count = history._first = record["count"]
        if record["positions"].shape[1] == layout.size:  # older files hold only some coordinates
            history._first, history._stride = record.get("first", 0), record["stride"]
            history._positions = [record["positions"].numpy()]
        absent = np.zeros(history.count)
        history._statistics = [
            np.stack([stored.get(n, absent) for n in ("log_density", *Stats._fields)])
        ]
        return history

    def kept(self, count: int) -> range:
        """The numbers of the draws, among the first ``count``, whose positions are kept."""
        return range(self._first, count, self._stride)

    def positions(self, count: int) -> np.ndarray:
        """The whole position of each of those draws, in a row."""
        return np.concatenate(self._positions)[: len(self.kept(count))]

    def statistics(self, count: int) -> tuple[np.ndarray, Stats]:
        """The log density and the other statistics of the first ``count`` draws."""
        empty = np.empty((1 + len(Stats._fields), 0))
        log_density, *stats = np.concatenate([empty, *self._statistics], axis=1)[:, :count]
        return log_density, Stats(*stats)
