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

_MOST_COLUMNS = 256
_MOST_ROWS = 2048


class History:
    """One chain's statistics for every draw, and a bounded, evenly spaced sample of positions."""

    def __init__(self, layout: Layout) -> None:
        # Every site is watched, since the slow ones are often small.
        share = max(_MOST_COLUMNS // len(layout.spans), 1) if layout.size > _MOST_COLUMNS else None
        spans = {name: range(span.start, span.stop) for name, span in layout.spans.items()}
        picks = {
            name: span[:: len(span) // share + 1] if share else span for name, span in spans.items()
        }
        self.sites = np.array([name for name, columns in picks.items() for _ in columns])
        self.columns = np.array([column for columns in picks.values() for column in columns])
        self.count, self._stride = 0, 1
        self._positions: list[np.ndarray] = []
        self._statistics: list[np.ndarray] = []

    def add(self, trace: Trace) -> None:
        first = -self.count % self._stride
        self._positions.append(trace.states.position[first :: self._stride, self.columns])
        self._statistics.append(np.stack([trace.states.log_density, *trace.stats]))
        self.count += len(trace.states.position)
        while self.count > _MOST_ROWS * self._stride:
            self._positions = [np.concatenate(self._positions)[::2].copy()]
            self._stride *= 2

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
            "columns": self.columns.tolist(),
            "positions": torch.tensor(self.positions(self.count), device="cpu"),
            "statistics": {name: torch.tensor(x, device="cpu") for name, x in named.items()},
        }

    @staticmethod
    def from_record(record: Mapping[str, Any], layout: Layout) -> History:
        history, stored = History(layout), record["statistics"]
        history.count, history._stride = record["count"], record["stride"]
        history.columns = np.array(record["columns"])
        ends = [span.stop for span in layout.spans.values()]
        history.sites = np.array(list(layout.spans))[
            np.searchsorted(ends, history.columns, "right")
        ]
        history._positions = [record["positions"].numpy()]
        absent = np.zeros(history.count)
        history._statistics = [
            np.stack([stored.get(n, absent) for n in ("log_density", *Stats._fields)])
        ]
        return history

    def positions(self, count: int) -> np.ndarray:
        """Those kept of the first ``count`` draws."""
        return np.concatenate(self._positions)[: -(-count // self._stride)]

    def statistics(self, count: int) -> tuple[np.ndarray, Stats]:
        """The log density and the other statistics of the first ``count`` draws."""
        empty = np.empty((1 + len(Stats._fields), 0))
        log_density, *stats = np.concatenate([empty, *self._statistics], axis=1)[:, :count]
        return log_density, Stats(*stats)
