"""A rotation onto the few directions that the data inform, in a spline, a walk or a process.

Non-centred coefficients have a standard normal prior in any basis. In this one, each of them is
either informed or not, so that one scale for each element is right.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from .fit import Fit
from .hessian import Gradients, Hessian, lanczos

_LEAST_SIZE, _LEAST_COUPLING = 16, 0.3  # of a site
_MOST_SITES = 6
_STEPS, _MOST_INFORMED = 64, 52
_INFORMED = 2.0  # the curvature of such a direction, over the least
_RANK_UNIT = 16  # since each rank is compiled apart


class Rotation(NamedTuple):
    """The orthogonal map x = z - Vᵀ T V z, a product of Householder reflections."""

    vectors: Tensor  #: V, with one reflection in each row
    weighted: Tensor  #: Tᵀ V

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return z - z @ self.vectors.T @ self.weighted, torch.zeros_like(z)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x - x @ self.weighted.T @ self.vectors, torch.zeros_like(x)

    def pullback(self, z: Tensor, gradient: Tensor) -> Tensor:
        return self.inverse(gradient)[0]


def find_rotation(
    gradients_at: Gradients, fit: Fit, sites: np.ndarray, random: np.random.Generator
) -> Rotation | None:
    """The rotation of each site that needs one, or None if none does."""
    reflections, sizes = [], np.bincount(sites)
    largest = np.argsort(-sizes, kind="stable")[:_MOST_SITES]
    for site in largest[sizes[largest] >= _LEAST_SIZE]:
        columns = np.flatnonzero(sites == site)
        unit = np.full(len(columns), 1 / fit.gradients[:, columns].std(0).mean())
        axes = _informed(Hessian.among(gradients_at, fit, columns, unit), random)
        if len(axes):
            packed = scipy.linalg.qr(axes.T, mode="raw")[0][0]
            reflections.append(rows := np.zeros((len(axes), len(sites))))
            rows[:, columns] = (np.tril(packed, -1) + np.eye(*packed.shape)).T
    if not reflections:
        return None
    vectors = np.vstack(reflections)
    gram = vectors @ vectors.T
    weighted = np.linalg.solve(np.tril(gram, -1) + np.diag(gram.diagonal() / 2), vectors)
    spare = (0, -len(vectors) % _RANK_UNIT), (0, 0)
    return Rotation(*[torch.from_numpy(np.pad(rows, spare)) for rows in (vectors, weighted)])


def _informed(hessian: Hessian, random: np.random.Generator) -> np.ndarray:
    """The stiff directions as rows, if they are few and are not the site's own elements."""
    if np.median(hessian.at_first().coupling(random)[1]) < _LEAST_COUPLING:
        return np.zeros((0, hessian.size))
    values, axes = lanczos(
        hessian.times, random.normal(size=hessian.size), min(hessian.size, _STEPS)
    )
    axes = axes[values > _INFORMED * np.abs(values).min()][::-1]
    return axes if len(axes) <= _MOST_INFORMED or hessian.size <= _STEPS else axes[:0]
