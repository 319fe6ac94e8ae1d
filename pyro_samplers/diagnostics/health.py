"""What the draws of a run say about whether to trust it."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import chdtri

from ..chains.chain import Trace
from ..target import Layout, listed
from ..transitions import Stats

_MOST_COLUMNS = 256
_MOST_ROWS = 2048
_BATCHES = 10  # in each chain
_LEAST_DRAWS = 40
_HEALTHY_TIME = 2.5  # an autocorrelation time that must not raise a false alarm
_SEPARATE_R_HAT = 3.0
_FALSE_ALARMS = 1e-3
_LIBRARIES = {"pyro_samplers", "pyro", "torch", "contextlib"}


class SamplingWarning(UserWarning):
    """The draws may not represent the posterior."""


def warn(concerns: Sequence[str]) -> None:
    """As one warning, at the user's own line."""
    if not concerns:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(" ".join(concerns), SamplingWarning, stacklevel=level)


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


def mixing_concerns(
    histories: Sequence[History], count: int, discrete: Sequence[str] = ()
) -> list[str]:
    """Split R-hat and ESS, of the coordinates and of their spreads, beyond what chance explains."""
    if count < _LEAST_DRAWS:
        return []
    chains, sites = [history.positions(count) for history in histories], histories[0].sites
    rows = min(map(len, chains)) // _BATCHES * _BATCHES
    draws = np.stack([chain[:rows].T for chain in chains], axis=1)  # column, chain, draw
    stuck = (draws.min(2) == draws.max(2)).any(1)
    if discrete:  # its value may be all but certain
        stuck &= ~np.isin(sites, discrete)
    if stuck.any():
        return [
            f"A chain never moved at {_named(sites, stuck)}. Give it more warm-up, a smaller step, "
            "or a proposal that covers the posterior."
        ]
    times = _batch_times(draws)
    many = 2 * len(sites) / _FALSE_ALARMS

    def by_chance(batches: int) -> float:
        freedom = batches * len(chains) - 1
        return _HEALTHY_TIME * chdtri(freedom, 1 / many) / freedom

    found = []
    r_hat = np.sqrt(1 + (times[2] - 1) / (rows // 2))
    if (apart := (r_hat > 1.01) & (times[2] > by_chance(2))).any():
        if r_hat.max() > _SEPARATE_R_HAT:  # so large that the figures mean nothing
            return [
                f"R-hat is over 3 at {_named(sites, apart)}: the chains are far apart. Look for "
                "swapped labels, a latent that nothing constrains, or several modes, which need "
                "Tempered."
            ]
        found.append(
            f"R-hat is about {r_hat.max():.2f} at {_named(sites, apart)}: the draws have not "
            "converged. Try more warm-up and draws, and look for several modes or a funnel."
        )
    ess = len(chains) * rows / np.maximum(times[_BATCHES], 1)
    if (few := (ess < 100 * len(chains)) & (times[_BATCHES] > by_chance(_BATCHES))).any():
        found.append(
            f"The effective sample size is about {ess.min():.0f} at {_named(sites, few)}. "
            "Draw more, raise thinning, or reparameterise."
        )
    return found


def _batch_times(draws: np.ndarray) -> dict[int, np.ndarray]:
    """Autocorrelation times from the means of 2 and of ``_BATCHES`` batches in each chain."""
    columns, chains, rows = draws.shape
    sample = np.sort(draws[:, :, :: rows // 16 + 1].reshape(columns, -1))
    low, middle, high = sample[:, np.arange(1, 4) * sample.shape[1] // 4].T[:, :, None, None]
    offsets = draws - middle
    bounded = offsets / (np.abs(offsets) + 2 * (high - low) + 1e-300)  # much as ranks are
    series = np.stack([bounded, np.abs(bounded)]).reshape(2, columns, chains * _BATCHES, -1)
    means = series.mean(-1)
    total = np.einsum("ijkl,ijkl->ij", series, series) / (chains * rows) - means.mean(-1) ** 2
    times = {}
    for batches in (2, _BATCHES):
        between = means.reshape(2, columns, chains * batches, -1).mean(-1)
        within = np.maximum(total - between.var(-1), 1e-12)
        times[batches] = (rows / batches * between.var(-1, ddof=1) / within).max(0)
    return times


def _named(sites: np.ndarray, chosen: np.ndarray) -> str:
    return listed(dict.fromkeys(sites[chosen].tolist()))
