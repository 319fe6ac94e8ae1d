"""Fit a preconditioner to draws and gradients together, by least Fisher divergence.

The covariance is the geometric mean of the draws' covariance and the inverse of the gradients'
(Seyboldt, Carlson and Carpenter, arXiv:2603.18845). For a Gaussian that is exact from any d + 1
points, whether or not the chain has mixed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from .metric import RANKS, Dense, Diagonal, LowRank, Metric, unit_metric
from .transform import LearnedTransform

# Added to both covariances, in units of the chain's step. It holds a direction that the chain has
# not explored to the old scale, and limits how fast a flat one grows.
_RIDGE = 1e-4
_LEAST_STRETCH, _DRAWS_PER_DIRECTION = 1.6, 4


class Fit(NamedTuple):
    """Draws from warm-up, one in each row, and the metric fitted to them. All are NumPy.

    Attributes:
        positions: The draws.
        gradients: The gradient of the log density at each.
        log_densities: The log density at each.
        metric: The fitted metric. ``as_torch`` makes it ready for a transition.
        step: A leapfrog step that suits the metric.
        columns: The coordinates of a position that it covers, or None if all.
    """

    positions: np.ndarray
    gradients: np.ndarray
    log_densities: np.ndarray
    metric: Metric
    step: float
    columns: np.ndarray | None = None

    def mode(self) -> np.ndarray:
        """The mode of the Gaussian with this metric, and the draws' mean gradient at their mean."""
        shift = self.metric.colour(self.metric.whiten_gradient(self.gradients.mean(0)))
        return self.positions.mean(0) + shift

    def centre(self) -> np.ndarray:
        """The mean, with the gradient as a control variate as far as the mean's error allows."""
        mean = self.positions.mean(0)
        shift = self.mode() - mean
        excess = math.sqrt(np.square(self.metric.whiten(shift)).mean() * len(self.positions)) / 4
        return mean + shift / max(excess, 1.0)

    def widest(self) -> float:
        """The largest standard deviation in any direction, in the metric's units."""
        return math.sqrt(_spreads(*self._whitened())[0].max())

    def stiffest(self) -> float:
        """The largest mean curvature of the log density in any direction, in the metric's units."""
        return _spreads(*self._whitened()[::-1])[0].max()

    def curvature(self) -> float:
        """The mean curvature of -log p over all directions, in the metric's units."""
        return self.metric.whiten_gradient(self.gradients).var(0).mean()

    def divergence(self) -> np.ndarray:
        """Each white coordinate's share of the Fisher divergence from the metric's Gaussian."""
        return np.square(np.add(*self._whitened())).mean(0)

    def diagonal(self) -> Fit:
        """The fit without its correlations, and with a step that is short enough for that."""
        fit = self._replace(metric=Diagonal(self.metric.scale))
        return fit._replace(step=fit.step / math.sqrt(max(fit.stiffest(), 1.0)))

    def noise(self) -> float:
        """The squared error to expect of the metric: 0 for a Gaussian, however few the draws."""
        return self.divergence().sum() / len(self.positions)

    def log_mass(self) -> float:
        """The log mass of a Gaussian with the fit's covariance, up to a constant.

        The draws' distances from the centre tell how far their densities were off by chance.
        """
        offsets, noise = (
            self.metric.whiten(self.positions - self.centre()),
            self.log_densities.std(),
        )
        chance = np.clip((np.square(offsets).sum(1).mean() - offsets.shape[1]) / 2, -noise, noise)
        return self.log_densities.mean() + chance + self.metric.log_volume()

    def covering(self) -> Metric:
        """The metric, widened to the draws' own spread where the posterior is not Gaussian."""
        if not isinstance(self.metric, Dense):
            return self.metric
        variances, axes = _spreads(*self._whitened())
        stretch = np.eye(len(axes)) + axes * (np.sqrt(np.maximum(variances, 1)) - 1) @ axes.T
        return Dense.of(self.metric.factor @ stretch)

    def _whitened(self) -> tuple[np.ndarray, np.ndarray]:
        x, g = self.positions - self.positions.mean(0), self.gradients - self.gradients.mean(0)
        return self.metric.whiten(x), self.metric.whiten_gradient(g)

    def moved(self, transform: LearnedTransform) -> Fit:
        """The draws in a transform's coordinates. The metric is still the old one."""
        z, log_det, pullback = transform.inverse(torch.from_numpy(self.positions))
        gradients = pullback(torch.from_numpy(self.gradients))
        log_densities = self.log_densities + log_det.numpy()
        return Fit(z.numpy(), gradients.numpy(), log_densities, self.metric, self.step)

    def restricted(self, columns: np.ndarray) -> Fit:
        """The fit to some of the coordinates."""
        if len(columns) == self.positions.shape[1]:
            return self._replace(columns=None)
        if self.columns is not None:
            columns = np.searchsorted(self.columns, columns)
        positions, gradients = self.positions[:, columns], self.gradients[:, columns]
        old = unit_metric(self.metric.scale[columns])
        metric = fit_metric(positions, gradients, old, step=0.1, mixed=True)
        return Fit(positions, gradients, self.log_densities, metric, self.step)


def _spreads(rows: np.ndarray, duals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variances of the rows along their principal axes, and those axes as columns.

    Positions and gradients have covariance -1 along any axis (Stein's identity). Where a sample
    shows more, the axis is wide by chance, and its variance is deflated to match.
    """
    count, size = rows.shape
    if size <= count:
        axes = np.linalg.eigh(rows.T @ rows)[1]
    else:
        axes = np.linalg.qr(_leading(rows, 8).T)[0]
    rows, duals = rows @ axes, duals @ axes
    return np.square(rows).sum(0) / np.maximum(-(rows * duals).sum(0), count), axes


def fit_metric(
    positions: np.ndarray, gradients: np.ndarray, old: Metric, step: float, mixed: bool
) -> Metric:
    """Fit a metric to the draws of a chain that moved by ``step`` in units of ``old``.

    If the chain has ``mixed``, the metric is held near the spread of the draws, since gradients say
    nothing of a flat region's walls.
    """
    x, g = positions - positions.mean(0), gradients - gradients.mean(0)
    count, size = x.shape
    if isinstance(old, Dense):
        floor = mixed * max(1 - math.sqrt(size / count), 0) ** 4 / 4
        change = _geometric_mean(old.whiten(x) / step, old.whiten_gradient(g) * step, floor)
        return Dense.of(step * old.factor @ change)
    unit = step * old.scale
    scale = fit_diagonal(x, g, unit, mixed)
    if count < 16:
        return unit_metric(scale)
    # A very wide or stiff direction shows in every coordinate, so the diagonal is fitted without.
    strongest = [_leading_scores(rows, min(count // 8, 8)) for rows in (x / scale, g * scale)]
    scores = np.linalg.qr(np.hstack(strongest))[0]
    rest = [rows - scores @ (scores.T @ rows) for rows in (x, g)]
    scale = fit_diagonal(rest[0], rest[1], np.minimum(unit, scale), mixed)
    return _with_stretches(scale, x / scale, g * scale)


def fit_diagonal(x: np.ndarray, g: np.ndarray, unit: np.ndarray, mixed: bool) -> np.ndarray:
    """The scales of a diagonal metric, from centred draws and gradients and the old ``unit``."""
    spread = np.square(x).mean(0) + _RIDGE * unit**2
    curvature = np.square(g).mean(0) + _RIDGE / unit**2
    return (spread / np.maximum(curvature, mixed / 4 / spread)) ** 0.25


def _geometric_mean(x: np.ndarray, g: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """A factor of Cov(x) # Cov(g)⁻¹. ``floor`` bounds Cov(x) Cov(g), which is ≥ 1 in the limit."""
    variances, axes = np.linalg.eigh(x.T @ x / len(x))
    root = axes * np.sqrt(np.maximum(variances, 0) + _RIDGE)
    g = g @ root
    products, axes = np.linalg.eigh(g.T @ g / len(g) + _RIDGE * root.T @ root)
    rounding = max(1e-15 * products[-1], _RIDGE**2)
    return root @ axes * np.maximum(products, max(floor, rounding)) ** -0.25


def _with_stretches(scale: np.ndarray, x: np.ndarray, g: np.ndarray) -> Metric:
    """Find directions on two thirds of the draws and measure them on the rest.

    With fewer draws than dimensions, many directions look wide or stiff by chance.
    """
    split = 2 * len(x) // 3
    basis = np.linalg.qr(np.vstack([_leading(x[:split]), _leading(g[:split])]).T)[0]
    factor = _geometric_mean(x[:split] @ basis, g[:split] @ basis)
    directions = basis @ np.linalg.eigh(factor @ factor.T)[1]
    spread, curvature = (x[split:] @ directions).var(0), (g[split:] @ directions).var(0)
    stretch = ((spread + _RIDGE**2) / (curvature + _RIDGE**2)) ** 0.25
    strength = np.abs(np.log(stretch))
    needed = np.count_nonzero(strength > math.log(_LEAST_STRETCH))
    if not needed:
        return unit_metric(scale)
    measurable = [rank for rank in RANKS if rank <= max(len(x) // _DRAWS_PER_DIRECTION, RANKS[0])]
    kept = np.argsort(-strength)[: next((r for r in measurable if r >= needed), measurable[-1])]
    return LowRank(scale, directions.T[kept], stretch[kept])


def _leading(rows: np.ndarray, count: int = RANKS[-1]) -> np.ndarray:
    """Rows that span the leading principal components."""
    return _leading_scores(rows, count).T @ rows


def _leading_scores(rows: np.ndarray, count: int) -> np.ndarray:
    return np.linalg.eigh(rows @ rows.T)[1][:, -count:]
