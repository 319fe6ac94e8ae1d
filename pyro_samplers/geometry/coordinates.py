"""Learns coordinates in which a posterior is near a standard normal.

A few hyperparameters are set apart. Given them, the rest is taken for a Gaussian, whose location,
scales and precision come of the curvature at some draws. Unlike the draws' own spread, that has
little noise in any dimension, and does not need a chain that has mixed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch

from .fit import Fit, fit_diagonal, fit_metric
from .hessian import Gradients, Hessian
from .local_scales import find_local_scales
from .location_scale import LocationScale
from .locations import fit_locations
from .metric import MAX_DENSE_SIZE, Dense, Metric, Sparse, unit_metric
from .precision import dense_metric, sparse_metric
from .rotation import find_rotation
from .scales import Scales, find_scales
from .transform import Composed, LearnedTransform

#: A function from rows of positions to states that have a ``log_density`` and a ``gradient``.
States = Callable[[np.ndarray], Any]
_POINTS = 8  # at which a tail is tried
_BEYOND = (
    0.0,
    0.5,
    1.2,
    3.0,
)  # how far past the draws the transform is tried, in standard deviations


class Coordinates(NamedTuple):
    """A transform, or None if a metric is enough, and the fit in its coordinates."""

    transform: LearnedTransform | None
    fit: Fit

    def refitted(self, fit: Fit, has_mixed: bool) -> Coordinates:
        """The same coordinates, with the metric corrected by other draws."""
        moved = _moved(fit, self.transform) if self.transform else fit
        return self._replace(fit=_corrected(moved._replace(metric=self.fit.metric), has_mixed))


def learn_coordinates(
    states_at: States,
    fit: Fit,
    sites: np.ndarray,
    has_mixed: bool,
    random: np.random.Generator,
    most_dense: int,
) -> Coordinates:
    """``sites`` has a number for each coordinate, which those of one site share.

    A site's local scales, or the coupling of its elements, are taken out before the hyperparameters.
    A site of up to ``most_dense`` elements may be rotated by a dense matrix.
    """
    probes = _gradients(states_at), fit, sites, random
    outer: LearnedTransform | None = find_local_scales(*probes)
    if outer is None:
        scales = find_scales(*probes)
        outer = find_rotation(*probes, most_dense) if len(scales.columns) else None
        if outer is None:
            return _given_scales(states_at, fit, scales, sites, has_mixed, random)
    states_at, fit = partial(_states_through, outer, states_at), _moved(fit, outer)
    rough = unit_metric(1 / fit.gradients.std(0))
    fit = fit._replace(metric=fit_metric(fit.positions, fit.gradients, rough, 1.0, True))
    scales = find_scales(_gradients(states_at), fit, sites, random)
    inner, fit = _given_scales(states_at, fit, scales, sites, has_mixed, random)
    return Coordinates(Composed(outer, inner) if inner else outer, fit)


def _given_scales(
    states_at: States,
    fit: Fit,
    scales: Scales,
    sites: np.ndarray,
    has_mixed: bool,
    random: np.random.Generator,
) -> Coordinates:
    """Fit the ``LocationScale`` that has these scales, and the metric behind it."""
    x, size = fit.positions, len(sites)
    top, rest = scales.columns, np.setdiff1d(np.arange(size), scales.columns)
    scale = scales.at(x)[:, rest]
    unit = np.square(fit.gradients[:, rest] * scale).mean(0) ** -0.5
    scale = scale * unit
    gradients = fit.gradients[:, rest] * scale
    hessian = Hessian.among(_gradients(states_at), fit, rest, scale)
    given = (dense_metric if size <= MAX_DENSE_SIZE else sparse_metric)(hessian, gradients, random)
    transform, moved, marginal = None, fit, np.zeros((0, 0))
    if len(top):
        # One Newton step from each draw finds its conditional mode, without the draw's noise.
        modes = x[:, rest] + scale * given.colour(given.whiten_gradient(gradients))
        moved = _moved(fit, transform := _transform(x, modes, scales, sites, unit))
        calibrated = scales.calibrated(moved, sites)
        if not np.allclose(calibrated.slope, scales.slope, rtol=0.1):
            moved = _moved(fit, transform := _transform(x, modes, calibrated, sites, unit))
        transform = _limited(transform, moved.positions, states_at).padded()
        own = moved.positions[:, top], moved.gradients[:, top]
        marginal = fit_metric(*own, unit_metric(scales.spread), 1.0, has_mixed)[1]
    moved = moved._replace(metric=_joined(given, unit, rest, marginal, top), step=size**-0.25)
    return Coordinates(transform, _corrected(moved, has_mixed))


def _transform(
    x: np.ndarray, modes: np.ndarray, scales: Scales, sites: np.ndarray, unit: np.ndarray
) -> LocationScale:
    theta, centre, count = scales.standardised(x), modes.mean(0), len(scales.slope)
    rest = np.setdiff1d(np.arange(len(sites)), scales.columns)
    offsets = (modes - centre) / unit
    found = fit_locations(offsets, scales.at(x)[:, rest], sites[rest], theta, count)
    location, shift = (np.zeros((len(rows), x.shape[1])) for rows in found[:2])
    location[:, rest], shift[:, rest] = found.location * unit, found.shift * unit
    location[0, rest] += centre
    is_centred = np.bincount(rest, found.is_centred, x.shape[1])
    limits = np.outer([-math.inf, math.inf], np.ones(theta.shape[1]))
    fields = *scales[:3], location, shift, np.r_[scales.slope, scales.bend], is_centred, limits
    return LocationScale(*map(torch.from_numpy, fields))


def _limited(transform: LocationScale, z: np.ndarray, states_at: States) -> LocationScale:
    """Hold the transform still from where it stops being right, beyond the draws of a scale.

    A funnel goes on as it began. Anything else is safer in the model's own coordinates, as a wrong
    transform would shut the chain out of a tail.
    """
    limits, rows = transform.limits.clone(), z[np.linspace(0, len(z) - 1, _POINTS).astype(int)]
    for index, side in product(range(len(transform.log_scale) // 2), (0, 1)):
        column = int(transform.columns[index])
        mean, spread = float(transform.mean[index]), float(transform.spread[index])
        sign, edge = 2 * side - 1, ((min, max)[side](z[:, column]) - mean) / spread
        for near, beyond in pairwise(_BEYOND):
            far, held, heights = torch.from_numpy(rows).clone(), limits.clone(), []
            far[:, column] = mean + spread * (edge + sign * beyond)
            held[side, index] = edge + sign * near
            for candidate in limits, held:
                x, log_det = transform._replace(limits=candidate).forward(far)
                heights.append(np.median(states_at(x.numpy()).log_density + log_det.sum(1).numpy()))
            if not heights[0] > heights[1]:
                limits = held
                break
    return transform._replace(limits=limits)


def _corrected(fit: Fit, has_mixed: bool) -> Fit:
    """With the least Fisher divergence, since the posterior is not quite Gaussian."""
    z, gradients, metric = fit.positions, fit.gradients, fit.metric
    if not isinstance(metric, Sparse):
        return fit._replace(metric=fit_metric(z, gradients, metric, 1.0, has_mixed))
    white = metric.whiten(z - z.mean(0)), metric.whiten_gradient(gradients - gradients.mean(0))
    change = fit_diagonal(*white, np.ones(z.shape[1]), has_mixed)
    return fit._replace(metric=metric._replace(scale=z.std(0), diagonal=metric.diagonal * change))


def _gradients(states_at: States) -> Gradients:
    return lambda rows: states_at(rows).gradient


def _states_through(transform: LearnedTransform, states_at: States, rows: np.ndarray) -> Any:
    x, log_det = transform.forward(z := torch.from_numpy(rows))
    states = states_at(x.numpy())
    gradient = transform.pullback(z, torch.from_numpy(states.gradient)).numpy()
    log_density = states.log_density + log_det.sum(1).numpy()
    return states._replace(log_density=log_density, gradient=gradient)


def _moved(fit: Fit, transform: LearnedTransform) -> Fit:
    z, log_det = transform.inverse(torch.from_numpy(fit.positions))
    gradients = transform.pullback(z, torch.from_numpy(fit.gradients))
    log_densities = fit.log_densities + log_det.sum(1).numpy()
    return Fit(z.numpy(), gradients.numpy(), log_densities, fit.metric, fit.step)


def _joined(
    given: Metric, unit: np.ndarray, rest: np.ndarray, marginal: np.ndarray, top: np.ndarray
) -> Metric:
    """The block-diagonal metric of the rest, in their units, and of the hyperparameters."""
    if not isinstance(given, Sparse):
        factor = scipy.linalg.block_diag(unit[:, None] * given[1], marginal)
        return Dense.of(factor[np.argsort(np.r_[rest, top])])
    precision = np.linalg.inv(marginal @ marginal.T)
    other = Sparse.of_cholesky(np.linalg.cholesky(precision), np.arange(len(top)))
    (i, j, first), (k, m, second) = given.factor.entries(), other.factor.entries()
    places = np.argsort(np.r_[rest, top])
    metric = Sparse.of(
        np.r_[rest[i], top[k]],
        np.r_[rest[j], top[m]],
        np.r_[first * unit[j] / unit[i], second],
        np.r_[given.pivots / unit, other.pivots][places],
    )
    directions = np.pad(given.directions, ((0, 0), (0, len(top))))[:, places]
    return metric._replace(directions=directions, stretch=given.stretch)
