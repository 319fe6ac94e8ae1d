"""Changes of coordinates."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Transform(NamedTuple):
    """A bijection x = T(z), from other coordinates to a chain's positions.

    Each direction gives a point and ``log_det``, since one run of a model finds both. Either way,
    ``log_det`` is a vector of terms whose sum is log |det ∂x/∂z|.
    """

    forward: Callable[[Tensor], tuple[Tensor, Tensor]]  #: from z to x and ``log_det``
    inverse: Callable[[Tensor], tuple[Tensor, Tensor]]  #: from x to z and ``log_det``


class LearnedTransform(Protocol):
    """A ``Transform`` that is a tuple of tensors, acts on the last axis, and carries gradients."""

    def forward(self, z: Tensor, /) -> tuple[Tensor, Tensor]:
        """Find x and ``log_det``."""

    def inverse(self, x: Tensor, /) -> tuple[Tensor, Tensor]:
        """Find z and ``log_det``."""

    def pullback(self, z: Tensor, gradient: Tensor, /) -> Tensor:
        """Turn the gradient of log p at x into that of log p + log |det ∂x/∂z| at z."""


class Composed(NamedTuple):
    """The learned transform x = outer(inner(z))."""

    outer: LearnedTransform
    inner: LearnedTransform

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        y, first = self.inner.forward(z)
        x, second = self.outer.forward(y)
        return x, first + second

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, second = self.outer.inverse(x)
        z, first = self.inner.inverse(y)
        return z, first + second

    def pullback(self, z: Tensor, gradient: Tensor) -> Tensor:
        return self.inner.pullback(z, self.outer.pullback(self.inner.forward(z)[0], gradient))


def site_of(point: Tensor, start: int, size: int) -> Tensor:
    """The coordinates of one site."""
    return point[..., start : start + size]


def with_site(point: Tensor, start: int, site: Tensor) -> Tensor:
    """The point with the coordinates of one site replaced."""
    return torch.cat([point[..., :start], site, point[..., start + site.shape[-1] :]], -1)
