"""The curvature of a log density at some of its draws, from differences of gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from .fit import Fit

#: A function from positions to the log density's gradients, with one in each row.
Gradients = Callable[[np.ndarray], np.ndarray]
STEP = 0.02  # in conditional standard deviations; long enough for float32
_POINTS, _COUPLING_PROBES = 8, 16
_MOST_CELLS = 2**15  # of the positions in one call, so that they stay in the processor's cache


class Hessian(NamedTuple):
    """Minus the Hessian of the log density, averaged over some points, as an operator.

    It is in coordinates that have been divided by ``scales`` at each point, and covers ``columns``.
    """

    gradients_at: Gradients
    positions: np.ndarray
    gradients: np.ndarray
    scales: np.ndarray
    columns: np.ndarray

    @staticmethod
    def among(
        gradients_at: Gradients, fit: Fit, columns: np.ndarray, scales: np.ndarray
    ) -> Hessian:
        """At a few of the fit's draws, the middle one first. ``scales`` may have a row for each."""
        rows = np.roll(np.linspace(0, len(fit.positions) - 1, _POINTS).astype(int), _POINTS // 2)
        scales = np.broadcast_to(scales, (len(fit.positions), len(columns)))
        return Hessian(
            gradients_at, fit.positions[rows], fit.gradients[rows], scales[rows], columns
        )

    @property
    def size(self) -> int:
        return len(self.columns)

    def at_first(self) -> Hessian:
        """The Hessian at the first point alone, which is cheaper."""
        positions, gradients, scales = self.positions[:1], self.gradients[:1], self.scales[:1]
        return self._replace(positions=positions, gradients=gradients, scales=scales)

    def each(self, vectors: np.ndarray) -> np.ndarray:
        """The products at each point, of shape (vector, point, coordinate) as ``vectors`` is.

        Its second axis may be 1 long, for vectors that all points share.
        """
        if len(vectors) > 1 and len(vectors) * self.positions.size > _MOST_CELLS:
            return np.concatenate([self.each(half) for half in np.array_split(vectors, 2)])
        moved = np.tile(self.positions, (len(vectors), 1, 1))
        moved[..., self.columns] += STEP * self.scales * vectors
        found = self.gradients_at(moved.reshape(-1, moved.shape[2])).reshape(moved.shape)
        return (self.gradients - found).take(self.columns, 2) * (self.scales / STEP)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """The mean product with a vector, or with each row of a matrix."""
        return self.each(vectors.reshape(-1, 1, self.size)).mean(1).reshape(vectors.shape)

    def coupling(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Roughly, the diagonal, and each row's sum of squares beside it over its square."""
        signs = random.choice([-1.0, 1.0], (_COUPLING_PROBES, self.size))
        responses = self.times(signs) * signs
        diagonal = np.abs(responses.mean(0))
        return diagonal, np.nan_to_num(responses.var(0) / diagonal**2)


def lanczos(
    times: Callable[[np.ndarray], np.ndarray], start: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Ritz values of a symmetric operator in rising order, and their vectors as rows."""
    basis, images = np.zeros((2, steps, len(start)))
    for step in range(steps):
        for _ in range(2):  # once leaves rounding errors that grow
            start = start - basis[:step] @ start @ basis[:step]
        basis[step] = start / np.linalg.norm(start)
        images[step] = times(basis[step])
        # A nudge keeps the search going once it has found an invariant subspace.
        start = images[step] + 1e-9 * np.linalg.norm(images[step]) * np.roll(basis[0], step + 1)
    projected = basis @ images.T
    values, vectors = scipy.linalg.eigh((projected + projected.T) / 2)
    return values, vectors.T @ basis
