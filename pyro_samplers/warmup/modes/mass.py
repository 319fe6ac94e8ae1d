"""The mass of one mode relative to another's, from draws in each."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import logsumexp

from ...geometry import Fit
from ..constants import FAR
from .peaks import Optimiser

_MOST_DRAWS = 64
_DECISIVE = 1000.0  # in log mass; so poor a fit may be too degenerate to map


def log_mass_ratio(optimiser: Optimiser, fit: Fit, base: Fit) -> float:
    """The ratio of the fitted Gaussians' masses, held within two bounds on the true one.

    For a map T from the base to the other mode, the ratio is the mean of p(Tx) |T'| / p(x) over the
    base's draws x. A sample mean of that errs low, and one for the way back errs high (Bennett,
    1976). T leaves alone the coordinates in which the modes agree, so that they add no noise.
    """
    gaussian = float(np.clip(fit.log_mass() - base.log_mass(), -_DECISIVE, _DECISIVE))
    # T could not take discrete values along.
    if optimiser.runner.compiled.target.discrete or not abs(gaussian) < _DECISIVE:
        return gaussian
    scale, stretch = base.metric.scale, np.log(fit.metric.scale / base.metric.scale)
    differs = (np.abs(fit.centre() - base.centre()) > FAR * scale) | (np.abs(stretch) > 1)
    columns = np.flatnonzero(differs | ~differs.any())
    here, there = base.restricted(columns), fit.restricted(columns)
    low = _log_mean_ratio(optimiser, base, columns, here, there)
    high = -_log_mean_ratio(optimiser, fit, columns, there, here)
    return sorted([low, gaussian, high])[1]


def _log_mean_ratio(
    optimiser: Optimiser, whole: Fit, columns: np.ndarray, source: Fit, goal: Fit
) -> float:
    rows = slice(None, None, math.ceil(len(whole.positions) / _MOST_DRAWS))
    mapped = whole.positions[rows].copy()
    white = source.metric.whiten(source.positions[rows] - source.centre())
    mapped[:, columns] = goal.centre() + goal.metric.colour(white)
    log_ratios = optimiser.log_densities(mapped) - whole.log_densities[rows]
    log_det = goal.metric.log_volume() - source.metric.log_volume()
    return logsumexp(log_ratios) - math.log(len(mapped)) + log_det
