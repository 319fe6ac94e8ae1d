"""Fits how the conditional modes of the other coordinates follow the hyperparameters."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

_SIGNIFICANCE = 2.0  # a coefficient whose squared z-score is under 4 times this shrinks to zero
_PASSES = 5
_MOST_CELLS = 2**22  # of the normal equations that are solved at once


class Locations(NamedTuple):
    """The fields of a ``LocationScale`` that have these names."""

    location: np.ndarray
    shift: np.ndarray
    is_centred: np.ndarray


def fit_locations(
    modes: np.ndarray,
    scale: np.ndarray,
    weight: np.ndarray,
    sites: np.ndarray,
    theta: np.ndarray,
    scales: int,
) -> Locations:
    """Fit modes ≈ a(θ) + scale · w · c(θ) in each column, in units of the scale.

    The first ``scales`` columns of θ set scales. Only c depends on those, since at the neck of a
    funnel the elements gather at a location that does not. For all the elements of a site, w is
    either the ``weight`` or, if they are centred, the scale.
    """
    width = 1 + theta.shape[1]
    if (count := math.ceil(modes.shape[1] * 4 * width**2 / _MOST_CELLS)) > 1:
        chunks = [np.array_split(columns, count, -1) for columns in (modes, scale, weight, sites)]
        parts = [
            fit_locations(m, s, w, i, theta, scales) for m, s, w, i in zip(*chunks, strict=True)
        ]
        return Locations(*[np.concatenate(fields, axis=-1) for fields in zip(*parts, strict=True)])
    features = np.c_[np.ones(len(theta)), theta]
    in_a = np.r_[0, 1 + scales : width]
    (plain, plain_cost), (centred, centred_cost) = (
        _sparse_regression(modes / scale, (features[:, in_a], 1 / scale), (features, w))
        for w in (weight, scale)
    )
    is_centred = np.bincount(sites, centred_cost - plain_cost)[sites] < 0
    found, location = np.where(is_centred, centred, plain), np.zeros((width, modes.shape[1]))
    location[in_a] = found[: len(in_a)]
    return Locations(location, found[len(in_a) :], is_centred.astype(float))


def _sparse_regression(
    y: np.ndarray, *terms: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Regress each column of y on shared features, each term times that column's own weights.

    An adaptive ridge sets to zero what the draws do not show, as it would extrapolate badly.
    Returns a row for each coefficient, and each column's information criterion.
    """

    def block(
        one: tuple[np.ndarray, np.ndarray], other: tuple[np.ndarray, np.ndarray]
    ) -> np.ndarray:
        return np.tensordot(one[1] * other[1], one[0][:, :, None] * other[0][:, None], (0, 0))

    gram = np.block([[block(row, column) for column in terms] for row in terms])
    moments = np.hstack([(y * weights).T @ features for features, weights in terms])
    ridge, (count, _), total = np.zeros_like(moments), y.shape, np.square(y).sum(0)
    for _ in range(_PASSES):
        penalty = ridge + 1e-9 * count
        found = np.linalg.solve(gram + penalty[:, None] * np.eye(len(gram[0])), moments[..., None])
        found = found[..., 0]
        noise = (
            np.maximum(total - (found * (moments + penalty * found)).sum(1), 1e-12 * total) / count
        )
        used = (ridge * found**2).sum(1) / noise
        ridge = _SIGNIFICANCE * noise[:, None] / (found**2 + 1e-30)
    return found.T, count * np.log(noise) + 3 * used
