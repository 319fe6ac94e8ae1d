"""Fits a ``LocationScale`` to some draws, and to points that it places further down each funnel."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch

from .fit import Fit
from .location_scale import LocationScale
from .locations import fit_locations
from .metric import Metric
from .scales import Scales

#: A function from rows of positions to states that have a ``log_density`` and a ``gradient``.
States = Callable[[np.ndarray], Any]
_POINTS = 16  # at which a tail is tried
_BEYOND = np.array([0.0, 0.5, 1.2, 3.0])  # how far past the draws that is, in standard deviations
_NECK_SPREADS, _NECK_DEPTH = 6.0, 3.0  # of a neck: in standard deviations, and at most in the log
_NEWTON_STEPS = 4  # to the modes in a neck, where the metric fits less well
_TOLERATED_NOISE = 1.2  # that a neck may add to the hyperparameters' gradients, as a factor


class ConditionalFit(NamedTuple):
    """A Gaussian for the other coordinates, given the hyperparameters."""

    scales: Scales
    unit: np.ndarray  #: in which each is measured, where its scale is 1
    metric: Metric  #: in those units

    def modes(self, positions: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """One Newton step from each position, which has none of a draw's noise."""
        rest = self.scales.others
        scale = self.scales.at(positions)[0][:, rest] * self.unit
        step = self.metric.colour(self.metric.whiten_gradient(gradients[:, rest] * scale))
        return positions[:, rest] + scale * step


def fit_location_scale(
    states_at: States, fit: Fit, given: ConditionalFit, sites: np.ndarray
) -> LocationScale:
    """``sites`` has a number for each coordinate, which those of one site share."""
    x, scales, unit = fit.positions, given.scales, given.unit
    modes = given.modes(x, fit.gradients)
    moved = fit.moved(transform := _through(x, modes, scales, sites, unit))
    calibrated = scales.calibrated(moved, sites)
    if not np.allclose(calibrated.slope, scales.slope, rtol=0.1):
        scales = calibrated
        moved = fit.moved(transform := _through(x, modes, scales, sites, unit))
    if len(necks := _necks(transform, moved.positions)):
        for _ in range(_NEWTON_STEPS):
            necks[:, scales.others] = given.modes(necks, states_at(necks).gradient)
        modes = np.r_[modes, necks[:, scales.others]]
        deeper = fit.moved(other := _through(np.r_[x, necks], modes, scales, sites, unit))
        before, after = (f.gradients[:, scales.columns].std(0) for f in (moved, deeper))
        if (after < _TOLERATED_NOISE * before).all():
            moved, transform = deeper, other
    return _limited(transform, moved.positions, states_at)


def _through(
    x: np.ndarray, modes: np.ndarray, scales: Scales, sites: np.ndarray, unit: np.ndarray
) -> LocationScale:
    """The transform with these scales whose locations pass through the modes."""
    theta, centre, rest = scales.standardised(x), modes.mean(0), scales.others
    scale, weight = (part[:, rest] for part in scales.at(x))
    offsets = (modes - centre) / unit
    found = fit_locations(offsets, scale, weight, sites[rest], theta, len(scales.slope))
    location, shift = (np.zeros((len(rows), x.shape[1])) for rows in found[:2])
    location[:, rest], shift[:, rest] = found.location * unit, found.shift * unit
    location[0, rest] += centre
    is_centred = np.bincount(rest, found.is_centred, x.shape[1])
    limits = np.outer([-math.inf, math.inf], np.ones(theta.shape[1]))
    curves = scales.log_scale, scales.log_ratio, scales.gain
    fields = *scales[:3], location, shift, *curves, is_centred, limits
    return LocationScale(*map(torch.from_numpy, fields))


def _necks(transform: LocationScale, z: np.ndarray) -> np.ndarray:
    """Some draws, moved down each funnel. Only there does it show exactly where elements gather."""
    inwards = (transform.log_ratio[1:] @ transform.is_centred).sign()
    depths = inwards * (_NECK_SPREADS * transform.spread[: len(inwards)]).clamp(max=_NECK_DEPTH)
    far = _some(z).repeat(len(depths), 1, 1)
    for index, depth in enumerate(depths):
        far[index, :, transform.columns[index]] += depth
    return transform.forward(far[depths != 0].flatten(0, 1))[0].numpy()


def _limited(transform: LocationScale, z: np.ndarray, states_at: States) -> LocationScale:
    """Hold the transform still from where it stops being right, beyond the draws of a scale.

    A funnel goes on as it began. Anything else is safer in the model's own coordinates, as a wrong
    transform would shut the chain out of a tail.
    """

    def is_right(index: int, side: int, limit: float, t: float) -> bool:
        """Whether the density at t is higher if the transform goes on past the limit."""
        column, mean, spread = (part.tolist()[index] for part in transform[:3])
        far, held, heights = _some(z)[::2], limits.clone(), []
        far[:, column], held[side, index] = mean + spread * t, limit
        for candidate in limits, held:
            x, log_det, _ = transform._replace(limits=candidate).forward(far)
            heights.append(np.median(states_at(x.numpy()).log_density + log_det.numpy()))
        return heights[0] > heights[1]

    limits, t = transform.limits.clone(), transform.standardised(torch.from_numpy(z)).numpy()
    for index, side in product(range(transform.scales), (0, 1)):
        stops = (min, max)[side](t[:, index]) + (2 * side - 1) * _BEYOND
        if not is_right(index, side, *stops[-2:]):
            wrong = (a for a, b in pairwise(stops[:-1]) if not is_right(index, side, a, b))
            limits[side, index] = next(wrong, stops[-2])
    return transform._replace(limits=limits)


def _some(z: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(z[np.linspace(0, len(z) - 1, _POINTS).astype(int)])
