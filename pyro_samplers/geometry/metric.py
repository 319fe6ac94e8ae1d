"""Metrics, which precondition a sampler as a mass matrix does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy
import torch

from ..compiler import UnitTriangular

Array = Any  # a tensor or a NumPy array
MAX_DENSE_SIZE = 128
RANKS = 4, 16, 48  # few, because each is compiled apart
_MOST_PADDED_SIZE = 4096  # up to which idle directions cost less than compiling without them


class Metric(Protocol):
    """A factor A of the inverse mass matrix Σ = A Aᵀ, so that x = A z for white z.

    It is a tuple of tensors or of NumPy arrays, and acts on the last axis. Σ approximates the
    posterior's covariance, and is diagonal, dense, or diagonal but for a few directions.
    """

    @property
    def scale(self) -> Array:
        """The standard deviation of each coordinate."""

    def colour(self, z: Array) -> Array:
        """Map a white vector to A z."""

    def whiten(self, x: Array) -> Array:
        """Map a vector to A⁻¹ x."""

    def whiten_gradient(self, g: Array) -> Array:
        """Map a gradient with respect to x to Aᵀ g, the gradient with respect to z."""

    def colour_gradient(self, g: Array) -> Array:
        """Map a gradient with respect to z to the gradient with respect to x."""

    def log_volume(self) -> float:
        """Compute log |det A|, for a metric in NumPy."""

    def __iter__(self) -> Iterator[Array]: ...

    def __getitem__(self, index: int, /) -> Array: ...


class Diagonal(NamedTuple):
    """The metric of a diagonal mass matrix, which scales each coordinate."""

    scale: Array

    def colour(self, z: Array) -> Array:
        return z * self.scale

    def whiten(self, x: Array) -> Array:
        return x / self.scale

    def whiten_gradient(self, g: Array) -> Array:
        return g * self.scale

    def colour_gradient(self, g: Array) -> Array:
        return g / self.scale

    def log_volume(self) -> float:
        return np.log(self.scale).sum()


class Dense(NamedTuple):
    """The metric of a dense mass matrix, which has every correlation."""

    scale: Array
    factor: Array
    transpose: Array  # stored, because a vector times a row-major matrix is the fast product
    inverse_transpose: Array

    @staticmethod
    def of(factor: np.ndarray) -> Dense:
        scale = np.sqrt(np.square(factor).sum(1))
        inverse = np.linalg.inv(factor / scale[:, None]) / scale
        return Dense(scale, factor, factor.T.copy(), inverse.T.copy())

    def colour(self, z: Array) -> Array:
        return z @ self.transpose

    def whiten(self, x: Array) -> Array:
        return x @ self.inverse_transpose

    def whiten_gradient(self, g: Array) -> Array:
        return g @ self.factor

    def colour_gradient(self, g: Array) -> Array:
        return g @ self.inverse_transpose.T

    def log_volume(self) -> float:
        return np.linalg.slogdet(self.factor)[1]


class LowRank(NamedTuple):
    """A diagonal scaling after a stretch along a few orthonormal directions."""

    diagonal: Array
    directions: Array  # one in each row
    stretch: Array

    @property
    def scale(self) -> Array:
        return self.diagonal * (1 + (self.stretch**2 - 1) @ self.directions**2) ** 0.5

    def colour(self, z: Array) -> Array:
        return _stretched(z, self.directions, self.stretch) * self.diagonal

    def whiten(self, x: Array) -> Array:
        return _stretched(x / self.diagonal, self.directions, 1 / self.stretch)

    def whiten_gradient(self, g: Array) -> Array:
        return _stretched(g * self.diagonal, self.directions, self.stretch)

    def colour_gradient(self, g: Array) -> Array:
        return _stretched(g, self.directions, 1 / self.stretch) / self.diagonal

    def log_volume(self) -> float:
        return np.log(self.diagonal).sum() + np.log(self.stretch).sum()


class Sparse(NamedTuple):
    """The metric of a sparse mass matrix L P² Lᵀ, after a stretch along a few directions.

    L is a ``UnitTriangular``, whose fields follow ``scale``, and P is the diagonal of ``pivots``.
    """

    scale: Array
    rows: Array
    columns: Array
    values: Array
    used: Array
    pivots: Array
    directions: Array  # one in each row
    stretch: Array
    diagonal: Array

    @staticmethod
    def of(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, pivots: np.ndarray) -> Sparse:
        """Room is left for more entries, so that one compiled program serves similar factors."""
        size, used = len(pivots), len(values)
        room = size * 4 ** math.ceil(math.log(used / max(size, 1) + 1.5, 4))
        entries = [np.pad(part, (0, room - used)) for part in (rows, columns, values)]
        ones, none = np.ones(size), np.zeros((0, size))
        return Sparse._make([ones, *entries, np.array([used]), pivots, none, ones[:0], ones])

    @staticmethod
    def of_cholesky(factor: Any, order: np.ndarray) -> Sparse:
        """From the lower factor of the mass matrix with its coordinates in this ``order``."""
        below, pivots = scipy.sparse.tril(factor, -1, "csc").tocoo(), factor.diagonal()
        values = below.data / pivots[below.col]
        return Sparse.of(order[below.row], order[below.col], values, pivots[np.argsort(order)])

    @property
    def factor(self) -> UnitTriangular:
        return UnitTriangular(*self[1:5])

    def colour(self, z: Array) -> Array:
        stretched = _stretched(z * self.diagonal, self.directions, self.stretch)
        return self.factor.solve(stretched / self.pivots, transpose=True)

    def whiten(self, x: Array) -> Array:
        white = self.factor.multiply(x, transpose=True) * self.pivots
        return _stretched(white, self.directions, 1 / self.stretch) / self.diagonal

    def whiten_gradient(self, g: Array) -> Array:
        white = self.factor.solve(g) / self.pivots
        return _stretched(white, self.directions, self.stretch) * self.diagonal

    def colour_gradient(self, g: Array) -> Array:
        unstretched = _stretched(g / self.diagonal, self.directions, 1 / self.stretch)
        return self.factor.multiply(unstretched * self.pivots)

    def log_volume(self) -> float:
        return np.log(self.diagonal / self.pivots).sum() + np.log(self.stretch).sum()


def _stretched(z: Array, directions: Array, by: Array) -> Array:
    return z + (z @ directions.T * (by - 1)) @ directions if len(by) else z


def unit_metric(scale: np.ndarray) -> Metric:
    """Make a NumPy metric with these standard deviations and no correlations.

    It has the class that a fitted one will have, so that one compiled program serves for both.
    """
    if len(scale) <= MAX_DENSE_SIZE:
        return Dense.of(np.diag(scale))
    if len(scale) <= _MOST_PADDED_SIZE:
        return LowRank(scale, np.zeros((RANKS[0], len(scale))), np.ones(RANKS[0]))
    return Diagonal(scale)


def identity_like(position: torch.Tensor) -> Metric:
    """Make the identity metric for a position, which a transition holds until warm-up fits one."""
    return as_torch(unit_metric(np.ones(len(position))), position.device)


def as_numpy(metric: Metric) -> Metric:
    """Convert a metric's tensors to NumPy arrays."""
    return type(metric)(*[part.numpy(force=True) for part in metric])


def as_torch(metric: Metric, device: torch.device) -> Metric:
    """Convert a NumPy metric, such as a ``Fit``'s, to tensors on the device."""
    return type(metric)(*[torch.from_numpy(part).to(device) for part in metric])
