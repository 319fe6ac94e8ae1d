"""The shape of a cloud of particles, and how much of it a moved cloud remembers."""

from __future__ import annotations

import numpy as np

from ..geometry import Fit, fit_metric, unit_metric
from ..geometry.metric import MAX_DENSE_SIZE


@np.errstate(all="ignore")
def fit_cloud(x: np.ndarray, log_densities: np.ndarray, gradients: np.ndarray | None = None) -> Fit:
    """Without gradients, those of the Gaussian with the cloud's covariance stand in."""
    count, size = x.shape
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


@np.errstate(all="ignore")
def correlations(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each column, with outliers squashed. A column that is constant has none."""
    centre = before.mean(0)
    unit = 3 * np.abs(before - centre).mean(0) + 1e-6 * np.abs(centre) + 1e-300
    first, second = (np.tanh((rows - centre) / unit) for rows in (before, after))
    variance = first.var(0)
    return np.where(variance > 1e-4, 1 - (first - second).var(0) / (variance + second.var(0)), 0)
