"""Rank-normalised split R-hat and effective sample sizes, as in Stan and ArviZ.

They follow Vehtari, Gelman, Simpson, Carpenter and Bürkner, Bayesian Analysis 16, 2021. Unless it
says otherwise, each function takes an array of shape (column, chain, draw).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import numpy as np
from scipy.special import ndtri

LEAST_DRAWS = 4  # in a chain, for any estimate
_CHUNK_CELLS = 2**15  # so that the work stays in the processor's cache
_DIRECT_LAGS = 12, 40  # most series need few lags, which dot products give faster than an FFT
_TAILS = 0.05, 0.95


class Estimator:
    """The convergence statistics of a few columns, which share one sort."""

    def __init__(self, draws: np.ndarray) -> None:
        self.draws = draws

    @cached_property
    def halves(self) -> np.ndarray:
        """Each chain as two, without the middle draw of an odd number."""
        columns, _, count = self.draws.shape
        even = np.delete(self.draws, count // 2, axis=2) if count % 2 else self.draws
        return even.reshape(columns, -1, count // 2)

    def r_hat(self) -> np.ndarray:
        """The larger of the one for the location and the folded one, for the spread."""
        scores, ordered = self._ranked
        size = ordered.shape[1]
        median = (ordered[:, (size - 1) // 2] + ordered[:, size // 2]) / 2
        folded, _ = normal_scores(np.abs(self.halves - median[:, None, None]))
        return np.fmax(_r_hat(scores), _r_hat(folded))

    def bulk_ess(self) -> np.ndarray:
        return _ess(self._ranked[0])

    def mean_ess(self) -> np.ndarray:
        return _ess(self.halves)

    def tail_ess(self) -> np.ndarray:
        """The smaller of those of the 5% and 95% quantiles."""
        columns, _, count = self.draws.shape
        ordered = np.sort(self.draws.reshape(columns, -1)) if count % 2 else self._ranked[1]
        quantiles = ordered.T[[int(p * (ordered.shape[1] - 1)) for p in _TAILS], :, None, None]
        below = (self.halves <= quantiles).reshape(-1, *self.halves.shape[1:])
        return _ess(below.astype(float)).reshape(len(_TAILS), columns).min(0)

    @cached_property
    def _ranked(self) -> tuple[np.ndarray, np.ndarray]:
        return normal_scores(self.halves)


@np.errstate(all="ignore")
def estimate(
    chains: Sequence[np.ndarray] | np.ndarray, *statistics: Callable[[Estimator], np.ndarray]
) -> np.ndarray:
    """A row of each statistic, from chains of shape (draw, column), in bounded extra memory.

    A column has NaN if it holds one, or if the chains are too short.
    """
    count, columns = chains[0].shape
    found = np.full((len(statistics), columns), math.nan)
    if count < LEAST_DRAWS:
        return found
    width = _CHUNK_CELLS // (len(chains) * count) + 1
    for start in range(0, columns, width):
        chunk = slice(start, start + width)
        draws = np.empty((min(width, columns - start), len(chains), count))
        np.stack([chain[:, chunk].T for chain in chains], axis=1, out=draws)
        block, has_nan = Estimator(draws), np.isnan(draws).any((1, 2))
        found[:, chunk] = np.where(has_nan, math.nan, [each(block) for each in statistics])
    return found


def normal_scores(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal quantile of each draw's rank in its column, and each column's draws in order."""
    rows = draws.reshape(len(draws), -1)
    size = rows.shape[1]
    order = rows.argsort()
    order += np.arange(0, rows.size, size)[:, None]
    ordered, scores = rows.take(order), np.empty(rows.size)
    scores[order] = _untied_scores(size)
    repeats = np.zeros(rows.size + 1, bool)  # whether each draw equals the one before it
    np.equal(ordered[:, 1:], ordered[:, :-1], out=repeats[:-1].reshape(rows.shape)[:, 1:])
    if repeats.any():  # tied draws share their mean rank
        first, last = (np.flatnonzero(repeats[1:] != repeats[:-1]) % size).reshape(-1, 2).T
        tied = order.ravel()[repeats[1:] | repeats[:-1]]
        scores[tied] = _score((first + last) / 2, size).repeat(last - first + 1)
    return scores.reshape(draws.shape), ordered


def autocorrelation_time(series: np.ndarray, noise: float = 0.0) -> np.ndarray:
    """1 + 2 Σ ρ by Geyer's initial monotone sequence, with ``noise`` taken off each ρ.

    It is 1 for a constant.
    """
    columns, chains, count = series.shape
    means = series.mean(2)
    centred = series - means[..., None]
    variance = np.einsum("ijk,ijk->i", centred, centred) / (chains * count)
    pooled = variance + means.var(1, ddof=1) if chains > 1 else variance
    within = variance * count / (count - 1)
    # A mean is rounded, so a constant may keep a tiny offset, which would never decay.
    varies = pooled > np.square(16 * np.spacing(means[:, 0]))
    times, pending = np.ones(columns), np.flatnonzero(varies)
    most = max((count - 1) // 2 * 2, 2)
    for lags in (*(lags for lags in _DIRECT_LAGS if lags < most), most):
        if not len(pending):
            break
        covariances = _autocovariances(centred[pending], lags)
        rho = 1 - noise - (within[pending, None] - covariances) / pooled[pending, None]
        rho[:, 0] = 1
        pairs = rho[:, ::2] + rho[:, 1::2]
        is_summed = np.logical_and.accumulate(pairs > 0, axis=1)
        is_open, is_summed[:, -1] = is_summed[:, -1].copy(), False
        end = np.arange(len(rho)), is_summed.sum(1)
        last = np.where(pairs[end] < 0, np.maximum(rho[:, ::2][end], 0), rho[:, ::2][end])
        total = (np.minimum.accumulate(pairs, axis=1) * is_summed).sum(1)
        times[pending] = np.maximum(2 * total - 1 + last, 1 / math.log10(chains * count))
        pending = pending[is_open]
    return times


def _autocovariances(centred: np.ndarray, lags: int) -> np.ndarray:
    """The autocovariances at the first lags, averaged over the chains."""
    columns, chains, count = centred.shape
    if lags > max(_DIRECT_LAGS):
        length = 1 << (2 * count - 1).bit_length()
        power = (np.abs(np.fft.rfft(centred, length)) ** 2).sum(1)
        return np.fft.irfft(power)[:, :lags] / (chains * count)
    # With zeros between them, the chains of a column are one long series.
    padded = np.zeros((columns, chains, count + lags))
    padded[..., :count] = centred
    column, _, draw = padded.strides
    shape = columns, lags, padded[0].size - lags + 1
    shifted = np.ndarray(shape, buffer=padded, strides=(column, draw, draw))  # a row for each lag
    return (shifted[:, :, None] @ shifted[:, :1, :, None])[..., 0, 0] / (chains * count)


def _ess(series: np.ndarray) -> np.ndarray:
    return series[0].size / autocorrelation_time(series)


def _r_hat(scores: np.ndarray) -> np.ndarray:
    means, count = scores.mean(2), scores.shape[2]
    centred = scores - means[..., None]
    within = np.einsum("ijk,ijk->i", centred, centred) / (scores.shape[1] * (count - 1))
    return np.sqrt(means.var(1, ddof=1) / within + (count - 1) / count)


def _score(places: np.ndarray, size: int) -> np.ndarray:
    """Blom's normal scores, of ranks counted from 0."""
    return ndtri((places + 5 / 8) / (size + 1 / 4))


@lru_cache(maxsize=4)
def _untied_scores(size: int) -> np.ndarray:
    return _score(np.arange(size), size)
