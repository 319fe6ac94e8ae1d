"""Metrics, which precondition a sampler as a mass matrix does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy
import torch

from ..compiler import multiply_sparse_triangular, solve_sparse_triangular

Array = Any  # a tensor or a NumPy array
MAX_DENSE_SIZE = 128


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
    """The metric of a sparse mass matrix L Lᵀ, after a stretch along a few directions.

    L is lower triangular, in compressed sparse columns, for the coordinates in another ``order``.
    """

    scale: Array
    order: Array
    places: Array  # of each coordinate in that order
    indptr: Array
    indices: Array
    values: Array
    directions: Array  # one in each row
    stretch: Array
    diagonal: Array

    @staticmethod
    def of(factor: Any, order: np.ndarray) -> Sparse:
        """Room is left for more entries, so that one compiled program serves similar factors."""
        factor, ones = scipy.sparse.tril(factor, format="csc").sorted_indices(), np.ones(len(order))
        room = len(order) * 4 ** math.ceil(math.log(factor.nnz / len(order) + 1, 4))
        rows, values = (np.pad(x, (0, room - factor.nnz)) for x in (factor.indices, factor.data))
        places, none = np.argsort(order), np.zeros((0, len(order)))
        return Sparse(ones, order, places, factor.indptr, rows, values, none, ones[:0], ones)

    @property
    def matrix(self) -> Any:
        """L for SciPy, of a metric in NumPy."""
        return scipy.sparse.csc_array((self.values, self.indices, self.indptr))

    def colour(self, z: Array) -> Array:
        return self._solve(_stretched(z * self.diagonal, self.directions, self.stretch), True)[
            ..., self.places
        ]

    def whiten(self, x: Array) -> Array:
        white = self._multiply(x[..., self.order], True)
        return _stretched(white, self.directions, 1 / self.stretch) / self.diagonal

    def whiten_gradient(self, g: Array) -> Array:
        return (
            _stretched(self._solve(g[..., self.order], False), self.directions, self.stretch)
            * self.diagonal
        )

    def colour_gradient(self, g: Array) -> Array:
        unstretched = _stretched(g / self.diagonal, self.directions, 1 / self.stretch)
        return self._multiply(unstretched, False)[..., self.places]

    def log_volume(self) -> float:
        return (
            np.log(self.diagonal).sum()
            + np.log(self.stretch).sum()
            - np.log(self.values[self.indptr[:-1]]).sum()
        )

    def _multiply(self, x: Array, transpose: bool) -> Array:
        if isinstance(x, np.ndarray):
            return x @ (self.matrix if transpose else self.matrix.T)
        return multiply_sparse_triangular(*self[3:6], x, transpose=transpose)

    def _solve(self, x: Array, transpose: bool) -> Array:
        if isinstance(x, np.ndarray):
            return scipy.sparse.linalg.splu(self.matrix, "NATURAL", 0).solve(x.T, "NT"[transpose]).T
        return solve_sparse_triangular(*self[3:6], x, transpose=transpose)


def _stretched(z: Array, directions: Array, by: Array) -> Array:
    return z + (z @ directions.T * (by - 1)) @ directions if len(by) else z


def unit_metric(scale: np.ndarray) -> Metric:
    """Make a NumPy metric with these standard deviations and no correlations.

    It has the class that a fitted one will have, so that one compiled program serves for both.
    """
    return Dense.of(np.diag(scale)) if len(scale) <= MAX_DENSE_SIZE else Diagonal(scale)


def identity_like(position: torch.Tensor) -> Metric:
    """Make the identity metric for a position, which a transition holds until warm-up fits one."""
    return as_torch(unit_metric(np.ones(len(position))), position.device)


def as_numpy(metric: Metric) -> Metric:
    """Convert a metric's tensors to NumPy arrays."""
    return type(metric)(*[part.numpy(force=True) for part in metric])


def as_torch(metric: Metric, device: torch.device) -> Metric:
    """Convert a NumPy metric, such as a ``Fit``'s, to tensors on the device."""
    return type(metric)(*[torch.from_numpy(part).to(device) for part in metric])
