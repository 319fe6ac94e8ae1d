"""Whether two runs drew from one distribution, as far as Monte Carlo error can tell."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ..diagnostics.convergence import Elements, varies
from ..diagnostics.estimator import Estimator, estimate, normal_scores

_FALSE_ALARMS = 1e-4  # for all the elements together
LEAST_ESS = 50  # below it, standard errors are too wide and too uncertain to vouch for a run


class Agreement(NamedTuple):
    """The verdict on two runs, and the largest difference between them."""

    agrees: bool | None = None  #: None if there is too little to go by
    z: float = math.nan  #: the largest difference, in standard errors
    element: str = ""  #: where that is
    sizes: tuple[float, float] = math.nan, math.nan  #: the smallest ESS behind it, in each run


def agreement(ours: Elements, theirs: Elements) -> Agreement:
    """Compare each element's location and spread, on the normal scores of the pooled ranks.

    Ranks make the test valid for heavy tails, where means and variances need not exist.
    """
    labels, series = [], []
    for label in (label for label in ours if label in theirs):
        pooled = np.concatenate([ours[label], theirs[label]])
        if varies(pooled):
            scores = normal_scores(pooled[None])[0][0]
            labels += [label, label]
            series += [scores, scores**2]
    if not labels:
        return Agreement()
    runs = np.split(np.stack(series), [len(ours[labels[0]])], axis=1)
    means = [run.mean((1, 2)) for run in runs]
    sizes = [_sizes(run) for run in runs]
    spread = np.stack(series).std((1, 2))
    z = np.abs(means[0] - means[1]) / (spread * np.sqrt(1 / sizes[0] + 1 / sizes[1]) + 1e-9)
    worst = int(z.argmax())
    least = float(sizes[0].min()), float(sizes[1].min())
    differs = z[worst] > -ndtri(_FALSE_ALARMS / (2 * len(z)))
    agrees = False if differs else True if min(least) >= LEAST_ESS else None
    return Agreement(agrees, float(z[worst]), labels[worst], least)


def is_short(run: Elements) -> bool:
    """Whether it has too few effective draws to agree even with itself."""
    return not agreement(run, run).agrees


def _sizes(series: np.ndarray) -> np.ndarray:
    """Each series' ESS. A constant, such as a value never drawn, gets the least of the rest."""
    sizes = np.nan_to_num(estimate(series.transpose(1, 2, 0), Estimator.mean_ess)[0], nan=1)
    moved = np.ptp(series, axis=(1, 2)) > 0
    return np.where(moved, sizes, sizes[moved].min() if moved.any() else 1)
