"""How slowly a chain mixes, judged from a short run."""

import math

import numpy as np

from ..diagnostics.estimator import Estimator, autocorrelation_time, estimate, normal_scores
from .constants import SMALL_SITE


def slowest_site_time(
    positions: np.ndarray, sites: np.ndarray, may_rest: np.ndarray | bool = False
) -> float:
    """Small sites are often the slow ones, so the noise of large ones must not hide them."""
    _, numbers, sizes = np.unique(sites, return_inverse=True, return_counts=True)
    is_small, may_rest = np.broadcast_arrays(sizes[numbers] <= SMALL_SITE, may_rest)
    parts = [part for part in (is_small, ~is_small) if part.any()]
    return max(worst_autocorrelation_time(positions[:, x], may_rest[x]) for x in parts)


def worst_autocorrelation_time(positions: np.ndarray, may_rest: np.ndarray | bool = False) -> float:
    """Over the coordinates and, counting half as NUTS's are longer too, their spreads.

    A discrete coordinate ``may_rest``: its posterior can be all but certain.
    """
    count, moving = len(positions), positions.min(0) < positions.max(0)
    if not (moving | may_rest).all():
        return float(count)
    # The worst of many columns has so much correlation by chance. An estimate is 1/count too low.
    noise = math.sqrt(math.log(2 + moving.sum()) / count) - 1 / count

    def longer_time(columns: Estimator) -> np.ndarray:
        scores, _ = normal_scores(columns.draws)
        series = np.concatenate([scores, np.abs(scores)])
        of_location, of_spread = autocorrelation_time(series, noise).reshape(2, -1)
        return np.maximum(of_location, of_spread / 2)

    return float(np.fmax.reduce(estimate([positions], longer_time)[0], initial=1))
