"""A basis for centred effects that are crossed, nested, or confounded with an intercept.

The data may fix every element given the others, yet leave sums of elements from several sites to
the prior. Where each scale only weights a quadratic form, the curvature is H = A + Σ w(θ) B, and
the generalised eigenvectors of B and H are the directions whose scales change apart.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .fit import Fit
from .hessian import Gradients, Hessian
from .scales import Scales
from .transform import Image

_POINTS, _MOST_SCALARS = 2, 12
_NUDGE = 0.1  # in standard deviations
_LEAST_CHANGE = 0.2  # of any direction's curvature, relative and for one standard deviation
_INDEFINITE = 0.05  # how far a weight's change may go the other way, as a share
_PRECEDENCE = 0.3  # of each scale beside the one before, where they call for different bases


class Linear(NamedTuple):
    """The linear transform x = z V. Its constant determinant is left out."""

    basis: Tensor  #: V
    dual: Tensor  #: its inverse

    def forward(self, z: Tensor) -> Image:
        return Image(z @ self.basis, z.new_zeros(z.shape[:-1]), self._pullback)

    def inverse(self, x: Tensor) -> Image:
        return Image(x @ self.dual, x.new_zeros(x.shape[:-1]), self._pullback)

    def _pullback(self, gradient: Tensor) -> Tensor:
        return gradient @ self.basis.T


class Eigenbasis(NamedTuple):
    """A ``Linear`` transform, and what the fit of the scales behind it needs to know."""

    transform: Linear
    sites: np.ndarray  #: for each direction, the site that has most of it
    weights: list[int]  #: the columns of the scales that it is made for


def find_eigenbasis(
    gradients_at: Gradients, fit: Fit, scales: Scales, sites: np.ndarray
) -> Eigenbasis | None:
    """The basis, or None unless the strongest scale is the weight of a quadratic form.

    Scalars are tried beside the ``scales``, since one may show in no element's own curvature.
    """
    found, columns = scales.columns[: len(scales.slope)], np.arange(len(sites))
    tried = np.union1d(found, columns[np.bincount(sites)[sites] == 1][:_MOST_SCALARS])
    if len(tried) == len(columns):  # which leaves no elements to find a basis for
        return None
    nearest = np.square(scales.standardised(fit.positions)[:, : len(found)]).sum(1).argsort()
    x, unit = fit.positions[nearest[:_POINTS]], 1 / fit.gradients.std(0)

    def curvature(x: np.ndarray) -> np.ndarray:
        hessian = Hessian(gradients_at, x, gradients_at(x), np.tile(unit, (len(x), 1)), columns)
        matrix = hessian.times(np.eye(len(sites)))
        return (matrix + matrix.T) / 2

    here, nudges = curvature(x), _NUDGE * fit.positions.std(0) * (columns == tried[:, None])
    changes = np.array([curvature(x + nudge) - here for nudge in nudges]) / _NUDGE
    _, relative = _whitened(here, changes, np.setdiff1d(columns, tried))
    least, most = np.sort(np.linalg.eigvalsh(relative)[:, [0, -1]] * [-1, 1]).T
    is_weight = (least < _INDEFINITE * most) & (most > _LEAST_CHANGE)
    if not is_weight[np.argmax(most * np.isin(tried, found))]:
        return None
    order = [index for index in np.argsort(-most) if is_weight[index]]
    rest = np.setdiff1d(columns, tried[order])
    white, relative = _whitened(here, changes[order], rest)
    vectors = white @ np.linalg.eigh(relative.T @ _PRECEDENCE ** np.arange(len(order)))[1]
    basis, sites = np.eye(len(sites)), sites.copy()
    basis[np.ix_(rest, rest)] = vectors.T * unit[rest]
    sites[rest] = sites[rest][np.abs(vectors).argmax(0)]
    linear = Linear(torch.from_numpy(basis), torch.from_numpy(np.linalg.inv(basis)))
    return Eigenbasis(linear, np.unique(sites, return_inverse=True)[1], tried[order].tolist())


def _whitened(
    matrix: np.ndarray, changes: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Axes in which a block of the matrix is the identity, and that block of each change."""
    values, axes = np.linalg.eigh(matrix[columns][:, columns])
    white = axes / np.sqrt(np.abs(values))
    return white, white.T @ changes[:, columns][..., columns] @ white
