"""The shape of a set of particles, and how much of it they remember after some moves."""

from __future__ import annotations

import numpy as np

from ..geometry import Fit, fit_metric, unit_metric
from ..geometry.metric import MAX_DENSE_SIZE

_MOST_CORRELATION = 0.3
_LEAST_MOVES_JUDGED = 6  # for the distance that they travel
_LEAST_GROWTH = 1.05  # of the distance travelled, with half as many moves again


@np.errstate(all="ignore")
def fit_particles(
    x: np.ndarray, log_densities: np.ndarray, gradients: np.ndarray | None = None
) -> Fit:
    """Fit a metric to particles. Without gradients, those of a matching Gaussian stand in."""
    count, size = x.shape
    x = _reined_in(x) if gradients is None else x
    spread = np.where(x.std(0) > 0, x.std(0), 1.0)
    if gradients is None:
        z = (x - x.mean(0)) / spread
        if size <= min(MAX_DENSE_SIZE, count // 4):
            z = np.linalg.solve(z.T @ z / count + 1e-10 * np.eye(size), z.T).T
        gradients = -z / spread
    metric = unit_metric(spread)
    for _ in range(2):  # one pass cannot shrink a direction more than a hundredfold
        metric = fit_metric(x, gradients, metric, step=1.0, mixed=True)
    return Fit(x, gradients, log_densities, metric, step=size**-0.25)


def _reined_in(x: np.ndarray) -> np.ndarray:
    """Clip the columns whose variance comes from a few outliers, as under heavy tails."""
    low, high = np.quantile(x, [0.1, 0.9], axis=0)
    span = high - low
    return np.where(
        (x.std(0) > 0.6 * span) & (span > 0), x.clip(low - span / 2, high + span / 2), x
    )


class Memory:
    """How much moved particles remember of their ``origin``, which has one in each row."""

    @np.errstate(all="ignore")
    def __init__(self, origin: np.ndarray) -> None:
        self._origin, self._centre = origin, origin.mean(0)
        spread = np.abs(origin - self._centre).mean(0)
        self._unit = 3 * spread + 1e-6 * np.abs(self._centre) + 1e-300
        self._first = self._squashed(origin)
        self._variance = self._first.var(0)
        self._travelled = np.zeros((2, origin.shape[1]))
        self._is_stalled = np.zeros(origin.shape[1], bool)

    @np.errstate(all="ignore")
    def has_faded(self, moved: np.ndarray, made: int) -> bool:
        """Whether every column has forgotten it, or all that it soon will, after so many moves."""
        first, second, variance = self._first, self._squashed(moved), self._variance
        lost = np.where(variance > 1e-4, (first - second).var(0) / (variance + second.var(0)), 1)
        is_forgotten = 1 - lost < _MOST_CORRELATION + 2 / len(first) ** 0.5
        if is_forgotten.all() or made < _LEAST_MOVES_JUDGED:
            return bool(is_forgotten.all())
        # What stays put in spite of more moves is the choice of a mode, which weights settle.
        # Rare hops between modes add to the mean distance for a long time, but not to the median.
        travelled = np.stack([lost, np.median(np.abs(moved - self._origin), 0)])
        is_level = (travelled < _LEAST_GROWTH * self._travelled).any(0)
        self._is_stalled |= is_level & (lost > 1e-9)
        self._travelled = travelled
        return bool((is_forgotten | self._is_stalled).all())

    def _squashed(self, rows: np.ndarray) -> np.ndarray:
        return np.tanh((rows - self._centre) / self._unit)
