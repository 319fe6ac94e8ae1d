"""Preconditioners. Each is a factor A of a covariance A Aᵀ, so that x = A z for white z.

They act on the last axis, and hold either tensors or NumPy arrays. ``colour`` is A z and
``whiten`` its inverse; ``whiten_gradient`` is Aᵀ g and ``colour_gradient`` its inverse.
``scale`` holds the standard deviation of each coordinate, and ``log_volume`` is log |det A|.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

Array = Any  # a tensor or a NumPy array
MAX_DENSE_SIZE = 128


class Diagonal(NamedTuple):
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
        return self._stretched(z, self.stretch) * self.diagonal

    def whiten(self, x: Array) -> Array:
        return self._stretched(x / self.diagonal, 1 / self.stretch)

    def whiten_gradient(self, g: Array) -> Array:
        return self._stretched(g * self.diagonal, self.stretch)

    def colour_gradient(self, g: Array) -> Array:
        return self._stretched(g, 1 / self.stretch) / self.diagonal

    def log_volume(self) -> float:
        return np.log(self.diagonal).sum() + np.log(self.stretch).sum()

    def _stretched(self, z: Array, by: Array) -> Array:
        return z + (z @ self.directions.T * (by - 1)) @ self.directions


Metric = Diagonal | Dense | LowRank


def unit_metric(scale: np.ndarray) -> Metric:
    """Independent coordinates, in the class that a fit will have, so that one program serves."""
    return Dense.of(np.diag(scale)) if len(scale) <= MAX_DENSE_SIZE else Diagonal(scale)


def identity_like(position: torch.Tensor) -> Metric:
    """What a transition holds until warm-up has a fit."""
    return as_torch(unit_metric(np.ones(len(position))), position.device)


def as_numpy(metric: Metric) -> Metric:
    return type(metric)(*[part.numpy(force=True) for part in metric])


def as_torch(metric: Metric, device: torch.device) -> Metric:
    return type(metric)(*[torch.from_numpy(part).to(device) for part in metric])
