"""How slowly a chain mixes, judged from a short run."""

import math

import numpy as np

_SLOWEST_COLUMNS = 24


def worst_autocorrelation_time(positions: np.ndarray) -> float:
    """Over the coordinates and, counting half as NUTS's are longer too, their spreads."""
    offsets = positions - np.median(positions, axis=0)
    with np.errstate(all="ignore"):
        offsets = np.tanh(offsets / (3 * np.abs(offsets).mean(0)))  # tails count as in ranks
        return max(_longest_time(offsets), _longest_time(np.abs(offsets)) / 2)


def _longest_time(series: np.ndarray) -> float:
    """1 + 2 Σ ρ over the first lags, each less the noise that the worst of many columns has."""
    count, size = series.shape
    series = (series - series.mean(0)) / series.std(0)
    if not np.isfinite(series).all():  # a coordinate that never moved
        return float(count)
    if size > _SLOWEST_COLUMNS:
        series = series[:, np.argsort((series[1:] * series[:-1]).sum(0))[-_SLOWEST_COLUMNS:]]
    power = np.abs(np.fft.rfft(series.T, 2 * count)) ** 2
    correlations = np.fft.irfft(power)[:, 1 : count // 2] / count
    excess = correlations - math.sqrt(math.log(2 * size) / count)
    return 1 + 2 * (excess * np.logical_and.accumulate(excess > 0, axis=1)).sum(1).max()
