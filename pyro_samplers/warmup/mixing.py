"""How slowly a chain mixes, judged from a short run."""

import math

import numpy as np

_SLOWEST_COLUMNS = 24


def worst_autocorrelation_time(positions: np.ndarray, may_rest: np.ndarray | bool = False) -> float:
    """Over the coordinates and, counting half as NUTS's are longer too, their spreads.

    A discrete coordinate ``may_rest``: its posterior can be all but certain.
    """
    moving = positions.min(0) < positions.max(0)
    if not (moving | may_rest).all():
        return float(len(positions))
    if not moving.any():
        return 1.0
    positions = positions if moving.all() else positions[:, moving]
    offsets = positions - np.median(positions, axis=0)
    with np.errstate(all="ignore"):
        offsets = np.tanh(offsets / (3 * np.abs(offsets).mean(0)))  # tails count as in ranks
        return max(_longest_time(offsets), _longest_time(np.abs(offsets)) / 2)


def _longest_time(series: np.ndarray) -> float:
    """1 + 2 Σ ρ over the first lags, each less the noise that the worst of many columns has."""
    count, size = series.shape
    series = (series - series.mean(0)) / (series.std(0) + 1e-9)
    if size > _SLOWEST_COLUMNS:
        series = series[:, np.argsort((series[1:] * series[:-1]).sum(0))[-_SLOWEST_COLUMNS:]]
    power = np.abs(np.fft.rfft(series.T, 2 * count)) ** 2
    correlations = np.fft.irfft(power)[:, 1 : count // 2] / count
    excess = correlations - math.sqrt(math.log(2 * size) / count)
    return 1 + 2 * (excess * np.logical_and.accumulate(excess > 0, axis=1)).sum(1).max()
