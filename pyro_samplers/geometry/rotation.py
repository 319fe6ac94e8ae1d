"""A rotation of a site onto the axes of its curvature, for a spline, a walk or a process.

The data inform some of these axes and leave the others to the prior, whichever way the model is
written. So one scale for each of them is right, as it is not for the site's own elements.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from .fit import Fit
from .hessian import Gradients, Hessian, lanczos
from .transform import Composed, Image, LearnedTransform, site_of, with_site

_LEAST_SIZE, _LEAST_COUPLING = 16, 0.3  # of a site
_MOST_SITES = 6
_STEPS, _MOST_INFORMED = 64, 52
_INFORMED = 2.0  # the curvature of such an axis, over the least
_RANK_UNIT = 16  # since each rank is compiled apart


class Rotation(NamedTuple):
    """The orthogonal map x = z - z F of one site. F is one square matrix, or two of low rank."""

    start: int  #: the first coordinate of the site
    factors: tuple[Tensor, ...]  #: of F

    def forward(self, z: Tensor) -> Image:
        return Image(self._turned(z), z.new_zeros(z.shape[:-1]), self._turned_back)

    def inverse(self, x: Tensor) -> Image:
        return Image(self._turned_back(x), x.new_zeros(x.shape[:-1]), self._turned_back)

    def _turned(self, z: Tensor) -> Tensor:
        site = site_of(z, self.start, len(self.factors[0]))
        return with_site(z, self.start, site - reduce(torch.matmul, self.factors, site))

    def _turned_back(self, x: Tensor) -> Tensor:
        return Rotation(self.start, tuple(f.T for f in reversed(self.factors)))._turned(x)


def find_rotation(
    gradients_at: Gradients,
    fit: Fit,
    sites: np.ndarray,
    random: np.random.Generator,
    most_dense: int,
) -> LearnedTransform | None:
    """The rotation of each site whose elements are coupled, or None if there is no such site.

    A site of over ``most_dense`` elements is rotated only if it has few stiff axes.
    """
    rotations, sizes = list[LearnedTransform](), np.bincount(sites)
    largest = np.argsort(-sizes, kind="stable")[:_MOST_SITES]
    for site in largest[sizes[largest] >= _LEAST_SIZE]:
        columns = np.flatnonzero(sites == site)
        unit = np.full(len(columns), 1 / fit.gradients[:, columns].std(0).mean())
        hessian = Hessian.among(gradients_at, fit, columns, unit)
        if np.median(hessian.at_first().coupling(random)[1]) < _LEAST_COUPLING:
            continue
        factors = _reflections(hessian, random) if hessian.size > _STEPS else []
        if not factors and hessian.size <= most_dense:
            matrix = hessian.times(identity := np.eye(hessian.size))
            factors = [identity - np.linalg.eigh(matrix + matrix.T)[1].T]
        if factors:
            tensors = [torch.from_numpy(np.ascontiguousarray(factor)) for factor in factors]
            rotations.append(Rotation(int(columns[0]), tuple(tensors)))
    return reduce(Composed, rotations) if rotations else None


def _reflections(hessian: Hessian, random: np.random.Generator) -> list[np.ndarray]:
    """The factors of Householder reflections onto the stiff axes, or none unless those are few."""
    values, axes = lanczos(hessian.times, random.normal(size=hessian.size), _STEPS)
    axes = axes[values > _INFORMED * np.abs(values).min()][::-1]
    if not 0 < len(axes) <= _MOST_INFORMED:
        return []
    packed = scipy.linalg.qr(axes.T, mode="raw")[0][0]
    vectors = (np.tril(packed, -1) + np.eye(*packed.shape)).T
    gram = vectors @ vectors.T
    weighted = np.linalg.solve(np.tril(gram, -1) + np.diag(gram.diagonal() / 2), vectors)
    spare = (0, -len(vectors) % _RANK_UNIT), (0, 0)
    return [np.pad(vectors, spare).T, np.pad(weighted, spare)]
