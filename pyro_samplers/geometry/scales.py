"""Finds the hyperparameters of a posterior, and how the other coordinates' scales follow them.

A coordinate's conditional scale is the inverse square root of its curvature. That is measured at
each of some draws, where it has far less noise than the draws' spread, and regressed on the draws.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from .fit import Fit
from .hessian import STEP, Gradients
from .pivots import find_locations

_MOST_SCALES = 8
_PROBED_APART, _FEW = 3, 4  # sites, each of more elements than that
_LEAST_SLOPE = 0.04  # of an element that curves; one that a scale leaves free must never do so
_LEEWAY = 1.05  # on a line's squared error, within which a curve is preferred
_POWERS = np.array([1, 2])  # of a hyperparameter in a precision, if it is a variance or a scale
_KNEES, _REACH = 64, 8.0  # the log ratios of precisions that are tried, and how far past the draws
_POINTS, _PROBES = 96, 3
_SIGNIFICANCE = 4.0  # in standard errors, for a site of one element
_MOST_GAIN = 0.1  # by which calibration may steepen a slope
_LEAST_EFFECT = 0.03  # the sum of the squared slopes of the log scales


class Scales(NamedTuple):
    """The hyperparameters and the scales that they set, with fields as in ``LocationScale``."""

    columns: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    slope: np.ndarray  #: of the log scales by each t that sets them, on average over the draws
    line: np.ndarray  #: the part of that which is the same everywhere
    log_ratio: np.ndarray
    gain: np.ndarray

    @property
    def log_scale(self) -> np.ndarray:
        """With the constant that makes each scale 1 at the mean."""
        return np.vstack([-self.gain * np.logaddexp(0, self.log_ratio[0]), self.line])

    @property
    def others(self) -> np.ndarray:
        """The columns that are not hyperparameters."""
        return np.setdiff1d(np.arange(len(self.gain)), self.columns)

    def standardised(self, positions: np.ndarray) -> np.ndarray:
        return (positions[:, self.columns] - self.mean) / self.spread

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scale of each coordinate of each position, and its weight if it is non-centred."""
        terms = np.c_[np.ones(len(positions)), self.standardised(positions)[:, : len(self.slope)]]
        u = terms @ self.log_ratio
        softplus = np.logaddexp(0, u)
        return np.exp(terms @ self.log_scale + self.gain * softplus), np.exp((u - softplus) / 2)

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
        # No scale shrinks faster than its prior's, so a curve is never steepened.
        gain = self.gain * np.where(self.log_ratio[1:], factors, 1).min(0, initial=1)
        return self._replace(slope=self.slope * factors, line=self.line * factors, gain=gain)


def find_scales(
    gradients_at: Gradients,
    fit: Fit,
    sites: np.ndarray,
    random: np.random.Generator,
    known: Sequence[int] = (),
) -> Scales:
    """``sites`` has a number for each coordinate, which those of one site share.

    The columns that set scales are chosen from the draws, unless they are ``known``.
    """
    count, size = fit.positions.shape
    rows = np.unique(np.linspace(0, count - 1, _POINTS).astype(int))
    x, g = fit.positions[rows], fit.gradients[rows]
    mean, spread, sizes = fit.positions.mean(0), fit.positions.std(0), np.bincount(sites)

    def log_scales(steps: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """From each coordinate's response to the steps of its own group."""
        squares = np.zeros_like(x)
        for group, step in product(np.unique(groups), STEP * steps):
            own = groups == group
            squares += own * np.square(gradients_at(x + own * step) - g)
        found = np.nan_to_num(-np.log(squares) / 4, False, 0, 0, 0) * (steps[0] != 0)
        return found - found.mean(0)

    slope, logs, columns = np.zeros((0, size)), np.zeros_like(x), list(known[:_MOST_SCALES])
    if not columns:
        logs = log_scales(fit.metric.colour(random.normal(size=(_PROBES, size))), 0 * sites)
        columns = _selected(x, logs, sizes[sites])
    if columns:
        # The largest sites are now probed apart, so that none shows another's curvature.
        ranks = np.argsort(np.argsort(-sizes, kind="stable")).clip(max=_PROBED_APART)
        steps = random.choice([-1.0, 1.0], (_PROBES, size)) / fit.gradients.std(0)
        steps[:, columns] = 0
        logs = log_scales(steps, np.where(sizes > _FEW, ranks, _PROBED_APART)[sites])
        slope = _pooled(*_least_squares(logs, ((x - mean) / spread)[:, columns]), sites)
        slope[:, columns] = 0
        is_kept = np.square(slope).sum(1) > _LEAST_EFFECT
        columns, slope = np.array(columns)[is_kept].tolist(), slope[is_kept]
        columns += find_locations(gradients_at, fit, columns, slope, random)
        slope[:, columns] = 0
    scales = columns[: len(slope)]
    curves = _curves(logs, ((x - mean) / spread)[:, scales], spread[scales], slope, sites)
    return Scales(np.array(columns, int), mean[columns], spread[columns], slope, *curves)


def _curves(
    logs: np.ndarray, t: np.ndarray, spread: np.ndarray, slope: np.ndarray, sites: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ``line``, ``log_ratio`` and ``gain`` that have the given slopes over the draws.

    A prior's scale has no effect while the data rule an element, and its full effect once the prior
    does. So the slope tells where that change lies, even if the draws have not reached it. Each
    element curves with one scale, and only if that fits its site as well as a line does.
    """
    line, log_ratio, gain = slope.copy(), np.zeros((1 + len(slope), len(sites))), 0.0 * sites
    t, effects = t - (middle := t.mean(0)), np.abs(slope) * spread[:, None]
    residuals, regression = logs - t @ slope, np.linalg.pinv(t)
    for scale, sign in product(range(len(slope)), (-1, 1)):
        is_felt = -sign * slope[scale] > _LEAST_SLOPE * spread[scale]
        own = np.flatnonzero((effects.argmax(0) == scale) & is_felt)
        site, rest = sites[own], residuals[:, own] + np.outer(t[:, scale], slope[scale, own])
        least = _LEEWAY * np.bincount(site, residuals[:, own].var(0))[site]
        for rate in sign * _POWERS * spread[scale]:
            u = rate * (t[:, [scale]] + middle[scale])
            knees = np.linspace(-u.max() - _REACH, -u.min() + _REACH, _KNEES)
            slopes = regression[scale] @ np.logaddexp(0, u + knees) / 2
            knee = np.interp(np.abs(slope[scale, own]), np.abs(slopes), knees)
            errors = np.bincount(site, (rest + np.logaddexp(0, u + knee) / 2).var(0))[site]
            is_better, least = errors < least, np.minimum(errors, least)
            better = own[is_better]
            log_ratio[0, better], log_ratio[1 + scale, better] = knee[is_better], rate
            line[scale, better], gain[better] = 0, -0.5
    return line, log_ratio, gain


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
