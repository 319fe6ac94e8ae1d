"""Learns coordinates in which a posterior is near a standard normal.

A few hyperparameters are set apart. Given them, the rest is taken for a Gaussian, whose location,
scales and precision come of the curvature at some draws. Unlike the draws' own spread, that has
little noise in any dimension, and does not need a chain that has mixed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch

from .eigenbasis import find_eigenbasis
from .fit import Fit, fit_diagonal, fit_metric
from .hessian import Gradients, Hessian
from .local_scales import find_local_scales
from .metric import MAX_DENSE_SIZE, Dense, Metric, Sparse, unit_metric
from .noncentring import ConditionalFit, States, fit_location_scale
from .precision import dense_metric, sparse_metric
from .rotation import find_rotation
from .scales import Scales, find_scales
from .skew import fit_skew
from .transform import Composed, LearnedTransform


class Coordinates(NamedTuple):
    """A transform, or None if a metric is enough, and the fit in its coordinates."""

    transform: LearnedTransform | None
    fit: Fit

    def behind(self, outer: LearnedTransform) -> Coordinates:
        """The whole change, if these were learned in the coordinates of ``outer``."""
        inner = self.transform
        return self._replace(transform=Composed(outer, inner) if inner else outer)

    def refitted(self, fit: Fit, has_mixed: bool) -> Coordinates:
        """The same coordinates, with the metric corrected by other draws."""
        moved = fit.moved(self.transform) if self.transform else fit
        return self._replace(fit=_corrected(moved._replace(metric=self.fit.metric), has_mixed))


def learn_coordinates(
    states_at: States,
    fit: Fit,
    sites: np.ndarray,
    has_mixed: bool,
    random: np.random.Generator,
    most_dense: int,
    known: Sequence[LearnedTransform] = (),
) -> Coordinates:
    """``sites`` has a number for each coordinate, which those of one site share.

    The ``known`` transforms come first. Then a site's local scales, or its elements' coupling, are
    taken out before the hyperparameters. A site of up to ``most_dense`` elements may be rotated by
    a dense matrix.
    """
    if known:
        states_at, fit = _behind(known[0], states_at, fit)
        inner = learn_coordinates(states_at, fit, sites, has_mixed, random, most_dense, known[1:])
        return inner.behind(known[0])
    probes, weights = (_gradients(states_at), fit, sites, random), list[int]()
    outer: LearnedTransform | None = find_local_scales(*probes)
    if outer is None:
        scales = find_scales(*probes)
        is_small = len(scales.columns) and len(sites) <= MAX_DENSE_SIZE
        if is_small and (basis := find_eigenbasis(probes[0], fit, scales, sites)):
            outer, sites, weights = basis
        elif not len(scales.columns) or not (outer := find_rotation(*probes, most_dense)):
            return _given_scales(states_at, fit, scales, sites, has_mixed, random)
    states_at, fit = _behind(outer, states_at, fit)
    scales = find_scales(_gradients(states_at), fit, sites, random, weights)
    return _given_scales(states_at, fit, scales, sites, has_mixed, random).behind(outer)


def _behind(outer: LearnedTransform, states_at: States, fit: Fit) -> tuple[States, Fit]:
    """The posterior and a fit to it, in a transform's coordinates."""
    fit = fit.moved(outer)
    rough = unit_metric(1 / fit.gradients.std(0))
    metric = fit_metric(fit.positions, fit.gradients, rough, 1.0, True)
    return partial(_states_through, outer, states_at), fit._replace(metric=metric)


def _given_scales(
    states_at: States,
    fit: Fit,
    scales: Scales,
    sites: np.ndarray,
    has_mixed: bool,
    random: np.random.Generator,
) -> Coordinates:
    """Fit the ``LocationScale`` that has these scales, and the metric behind it."""
    size, top, rest = len(sites), scales.columns, scales.others
    scale = scales.at(fit.positions)[0][:, rest]
    unit = np.square(fit.gradients[:, rest] * scale).mean(0) ** -0.5
    scale = scale * unit
    gradients = fit.gradients[:, rest] * scale
    hessian = Hessian.among(_gradients(states_at), fit, rest, scale)
    given = (dense_metric if size <= MAX_DENSE_SIZE else sparse_metric)(hessian, gradients, random)
    transform, moved, marginal = None, fit, np.zeros((0, 0))
    if len(top):
        outer = fit_location_scale(states_at, fit, ConditionalFit(scales, unit, given), sites)
        moved = fit.moved(outer := outer.padded())
        columns, mean, spread = (part[: outer.scales] for part in outer[:3])
        skew = fit_skew(moved, columns, mean, spread, len(scales.slope))
        transform, moved = Composed(outer, skew), moved.moved(skew)
        own = moved.positions[:, top], moved.gradients[:, top]
        marginal = fit_metric(*own, unit_metric(scales.spread), 1.0, has_mixed)[1]
    moved = moved._replace(metric=_joined(given, unit, rest, marginal, top), step=size**-0.25)
    return Coordinates(transform, _corrected(moved, has_mixed))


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
    x, log_det, pullback = transform.forward(torch.from_numpy(rows))
    states = states_at(x.numpy())
    gradient = pullback(torch.from_numpy(states.gradient)).numpy()
    log_density = states.log_density + log_det.numpy()
    return states._replace(log_density=log_density, gradient=gradient)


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
