"""Finds the hyperparameters of a posterior, and how the other coordinates' scales follow them.

A coordinate's conditional scale is the inverse square root of its curvature. That is measured at
each of some draws, where it has far less noise than the draws' spread, and regressed on the draws.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .fit import Fit
from .hessian import STEP, Gradients
from .pivots import find_locations

_MOST_SCALES = 8
_POINTS, _PROBES = 96, 3
_SIGNIFICANCE = 4.0  # in standard errors, for a site of one element
_MOST_GAIN = 0.1  # by which calibration may steepen a slope
_LEAST_EFFECT = 0.03  # the sum of the squared slopes of the log scales


class Scales(NamedTuple):
    """The fields of a ``LocationScale`` that have these names."""

    columns: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    slope: np.ndarray
    bend: np.ndarray

    def standardised(self, positions: np.ndarray) -> np.ndarray:
        return (positions[:, self.columns] - self.mean) / self.spread

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The scale of each coordinate of each position."""
        t = self.standardised(positions)[:, : len(self.slope)]
        return np.exp(t @ self.slope + (np.sqrt(1 + t**2) - 1) @ self.bend)

    def calibrated(self, moved: Fit, sites: np.ndarray) -> Scales:
        """The scales, multiplied site by site so that the hyperparameters move most freely.

        That is where their gradient varies least. ``moved`` has the draws in coordinates with these
        scales. A few stiff directions can rule every element's curvature, while most do not change.
        """
        by_log_scale = (moved.positions - moved.positions.mean(0)) * moved.gradients + 1
        theta, factors = self.standardised(moved.positions), np.ones_like(self.slope)
        scores = moved.gradients[:, self.columns] * self.spread
        for slope, score, factor in zip(self.slope, scores.T, factors, strict=False):
            effects = np.bincount(sites, slope**2)
            groups = sites == np.flatnonzero(effects > effects.max() / 20)[:, None]
            features = np.c_[by_log_scale @ (groups * slope).T, theta]
            excess, noise = (x[: len(groups), 0] for x in _least_squares(score[:, None], features))
            excess *= np.nan_to_num(1 - 2 * noise / excess**2).clip(0)
            factor -= excess.clip(-_MOST_GAIN / np.abs(groups * slope).max(1), 1) @ groups
        return self._replace(slope=self.slope * factors, bend=self.bend * factors)


def find_scales(
    gradients_at: Gradients, fit: Fit, sites: np.ndarray, random: np.random.Generator
) -> Scales:
    """``sites`` has a number for each coordinate, which those of one site share."""
    count, size = fit.positions.shape
    rows = np.unique(np.linspace(0, count - 1, _POINTS).astype(int))
    x, g = fit.positions[rows], fit.gradients[rows]
    steps = STEP * fit.metric.colour(random.normal(size=(_PROBES, size)))

    def log_scales(held: list[int]) -> np.ndarray:
        steps[:, held] = 0
        squares = sum(np.square(gradients_at(x + step) - g) for step in steps)
        found = np.nan_to_num(-np.log(squares) / 4, False, 0, 0, 0)
        found[:, held] = 0
        return found - found.mean(0)

    mean, spread = fit.positions.mean(0), fit.positions.std(0)
    slope = bend = np.zeros((0, size))
    if columns := _selected(x, log_scales([]), np.bincount(sites)[sites]):
        t = (x[:, columns] - mean[columns]) / spread[columns]
        found, noise = _least_squares(log_scales(columns), np.c_[t, np.sqrt(1 + t**2)])
        slope, bend = np.split(_pooled(found, noise, sites), 2)
        slope[:, columns] = 0
        is_kept = np.square(slope).sum(1) > _LEAST_EFFECT
        columns, slope, bend = np.array(columns)[is_kept].tolist(), slope[is_kept], bend[is_kept]
        columns += find_locations(gradients_at, fit, columns, slope, random)
        slope[:, columns] = bend[:, columns] = 0
    return Scales(np.array(columns, int), mean[columns], spread[columns], slope, bend)


def _selected(x: np.ndarray, log_scales: np.ndarray, site_sizes: np.ndarray) -> list[int]:
    """The coordinates that explain the log scales, by forward selection.

    Differences between draws are used, since all that mixes slowly is correlated in a short run.
    """
    spread = x.std(0)
    x, y, chosen = np.diff(x, axis=0), np.diff(log_scales, axis=0), list[int]()
    while len(chosen) < min(_MOST_SCALES, x.shape[1] - 1):
        # Neighbouring differences share a draw, and its noise.
        gram, squares = np.triu(y @ y.T, 2), np.square(x).sum(0)
        excess = (2 * (gram @ x * x).sum(0) - (x * y).sum(0) ** 2) / squares
        significance = excess * len(x) / (2 * np.linalg.norm(gram))
        # An element of a large site has more chances to pass, and is less likely to be the one.
        odds = 1 + np.log(site_sizes)
        scores = np.nan_to_num(significance / odds) * (
            excess / squares * spread**2 > _LEAST_EFFECT * odds**2
        )
        scores[chosen] = 0
        if not scores[best := int(scores.argmax())] > _SIGNIFICANCE:
            break
        chosen.append(best)
        unit = x[:, best] / math.sqrt(squares[best])
        x, y = x - np.outer(unit, unit @ x), y - np.outer(unit, unit @ y)
        y[:, best] = 0
    return chosen


def _least_squares(y: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients for each column of y, and their variances, doubled for autocorrelation."""
    y, features = y - y.mean(0), features - features.mean(0)
    inverse = np.linalg.pinv(features.T @ features)
    found = inverse @ features.T @ y
    residual = np.square(y - features @ found).sum(0) / max(len(y) - len(inverse) - 1, 1)
    return found, 2 * np.outer(inverse.diagonal(), residual) + 1e-12


def _pooled(found: np.ndarray, noise: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Coefficients, shrunk towards their site's mean as far as their noise calls for.

    The errors of thousands of elements would otherwise add up, and hold the hyperparameters still.
    """

    def site_mean(rows: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(sites, row) for row in rows])[:, sites] / sizes

    sizes = np.bincount(sites)[sites]
    mean, typical = site_mean(found), site_mean(noise)
    mean *= np.nan_to_num(1 - typical / sizes / mean**2).clip(0, 1)
    between = (site_mean(np.square(found - mean)) - typical).clip(0)
    return mean + (found - mean) * between / (between + noise)
