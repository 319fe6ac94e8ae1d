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


class Image(NamedTuple):
    """The result of a ``LearnedTransform`` in either direction."""

    point: Tensor
    log_det: Tensor  #: log |det ∂x/∂z|
    #: Turns the gradient of log p at x into that of log p + ``log_det`` at z. As in
    #: ``torch.func.vjp``, it holds what was computed on the way.
    pullback: Callable[[Tensor], Tensor]


class LearnedTransform(Protocol):
    """A bijection that is a tuple of tensors, acts on the last axis, and carries gradients."""

    def forward(self, z: Tensor, /) -> Image:
        """Find x."""

    def inverse(self, x: Tensor, /) -> Image:
        """Find z."""


class Composed(NamedTuple):
    """The learned transform x = outer(inner(z))."""

    outer: LearnedTransform
    inner: LearnedTransform

    def forward(self, z: Tensor) -> Image:
        inner = self.inner.forward(z)
        outer = self.outer.forward(inner.point)
        return _through_both(outer.point, outer, inner)

    def inverse(self, x: Tensor) -> Image:
        outer = self.outer.inverse(x)
        inner = self.inner.inverse(outer.point)
        return _through_both(inner.point, outer, inner)


def _through_both(point: Tensor, outer: Image, inner: Image) -> Image:
    return Image(point, outer.log_det + inner.log_det, lambda g: inner.pullback(outer.pullback(g)))


def site_of(point: Tensor, start: int, size: int) -> Tensor:
    """The coordinates of one site."""
    return point[..., start : start + size]


def with_site(point: Tensor, start: int, site: Tensor) -> Tensor:
    """The point with the coordinates of one site replaced."""
    return torch.cat([point[..., :start], site, point[..., start + site.shape[-1] :]], -1)
