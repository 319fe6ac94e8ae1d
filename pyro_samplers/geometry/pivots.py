"""Finds the hyperparameters that set locations, among the coordinates that follow a scale."""

from __future__ import annotations

import numpy as np
import scipy

from .fit import Fit
from .hessian import Gradients, Hessian

_MOST_LOCATIONS = 13
_FEW_ELEMENTS, _MOST_ELEMENTS = 48, 256  # whose Hessian is found whole: always, and if coupled
_FREE_SHARE = 0.003  # of the largest relative change in curvature
_WEAK_COUPLING = 0.1


def find_locations(
    gradients_at: Gradients,
    fit: Fit,
    scales: list[int],
    slope: np.ndarray,
    random: np.random.Generator,
) -> list[int]:
    """The coordinates, such as a group's mean, that fix what a scale leaves free.

    Their curvature follows the scale as the group's does, but their spread does not.
    """
    found, row = list[int](), np.argsort(fit.log_densities)[len(fit.positions) // 2]
    unit = 1 / fit.gradients.std(0)
    for column, own in zip(scales, np.abs(slope), strict=True):
        group = np.flatnonzero((own == np.abs(slope).max(0)) & (own > own.max() / 4))
        group = np.setdiff1d(group, scales + found)
        x = fit.positions[[row, row]]
        x[1, column] += unit[column]
        hessian = Hessian(gradients_at, x, gradients_at(x), np.tile(unit[group], (2, 1)), group)
        if len(group) > 2:
            more = _locations_within(hessian, random)
            found += group[more].tolist() if len(found) + len(more) <= _MOST_LOCATIONS else []
    return found


def _pivots(hessian: Hessian) -> np.ndarray:
    """One coordinate for each direction whose curvature is the same at the two points."""
    before, after = hessian.each(np.eye(hessian.size)[:, None]).swapaxes(0, 1)
    values, axes = np.linalg.eigh(before + before.T)
    axes /= np.sqrt(np.abs(values))
    change = axes.T @ (after - before) @ axes
    shares, directions = np.linalg.eigh(change + change.T)
    free = axes @ directions[:, np.abs(shares) < _FREE_SHARE * np.abs(shares).max()]
    free = np.linalg.qr(free)[0]
    pivots = scipy.linalg.qr(free.T, pivoting=True)[2][: free.shape[1]]
    return pivots[np.square(free[pivots]).sum(1) < 0.99]  # the others are free by themselves


def _locations_within(hessian: Hessian, random: np.random.Generator) -> np.ndarray:
    """In a large group, the coordinates that are tied to many, each of which is tied to few."""
    diagonal, coupling = hessian.coupling(random)
    if hessian.size <= (_MOST_ELEMENTS if np.median(coupling) > _WEAK_COUPLING else _FEW_ELEMENTS):
        return _pivots(hessian)
    best = np.argsort(-coupling)[:_MOST_LOCATIONS]
    is_own = np.arange(hessian.size) == best[:, None]
    columns = hessian.times(is_own)
    ties = np.square(columns) * ~is_own / diagonal / np.abs(columns[is_own])[:, None]
    total = ties.sum(1)
    of_neighbours = np.maximum(ties @ coupling / total, ties.max(1))
    return best[total > np.maximum(_WEAK_COUPLING, 10 * of_neighbours)]
