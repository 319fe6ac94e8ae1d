"""The sets of candidate values over which a sweep draws each coordinate.

A finite support is one window, so the update is the exact conditional. For counts, the window is
evenly spaced around the current value, which has a uniformly random place in it; every value of the
window is then equally likely to have produced it, and the draw is again a Gibbs step. Where some
are likelier, ``log_weight`` says by how much.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .state import scalar
from .step_size import StepSize

_LARGEST_LEAP = 1e15  # whole numbers are exact up to here
_TAIL = 0.25
_UNIT_SHARE, _UNIT_SPACING, _SHARE_MOVED = 1 / 3, 2.0, 0.35


class Whole(NamedTuple):
    """The window low, low + 1, ... A value outside it stays put."""

    size: int
    low: Tensor

    def draw(self, current: Tensor) -> tuple[Tensor, Tensor]:
        """Find the place of each current value in its window, and the spacing."""
        place = current - self.low
        inside = (place >= 0) & (place < self.size)
        return place * inside, inside.double()

    def log_weight(self, values: Tensor) -> float:
        return 0.0

    def updated(self, moved: Tensor) -> Whole:
        return self


class Nearby(NamedTuple):
    """A window whose spacing is 1 or more, on a scale that each coordinate learns."""

    size: int
    scale: StepSize

    def draw(self, current: Tensor) -> tuple[Tensor, Tensor]:
        spacing = 1 + ((0.5 + self.scale.value) * torch.randn_like(current).abs()).floor()
        return (self.size * torch.rand_like(current)).floor(), spacing

    def log_weight(self, values: Tensor) -> float:
        return 0.0

    def updated(self, moved: Tensor) -> Nearby:
        return self._replace(scale=self.scale.updated(moved))


class Leap(NamedTuple):
    """A window of the current count and an independent one, which can cross a gap.

    The other count has P(n ≥ k) = (k + 1)^(-1/4).
    """

    size: int = 2

    def draw(self, current: Tensor) -> tuple[Tensor, Tensor]:
        other = (torch.rand_like(current) ** (-1 / _TAIL)).floor() - 1
        place = (2 * torch.rand_like(current)).floor()
        return place, torch.where(other < _LARGEST_LEAP, (other - current) * (1 - 2 * place), 0.0)

    def log_weight(self, values: Tensor) -> Tensor:
        """Weigh each value by the inverse of its chance to be drawn, as a logarithm."""
        return _TAIL * values.log1p() - (-(-_TAIL * (1 / (1 + values)).log1p()).expm1()).log()

    def updated(self, moved: Tensor) -> Leap:
        return self


class Continuous(NamedTuple):
    """A window for standardised real values, on the prior's scale or on one that each learns.

    The first suits a value in a spike, and the second one that the data pin down in a slab.
    """

    scale: StepSize
    size: int = 3
    unit_share: float = _UNIT_SHARE  # of the windows, which are on the prior's scale

    @staticmethod
    def learning(
        like: Tensor, start: Tensor | float = 1.0, unit_share: float = _UNIT_SHARE
    ) -> Continuous:
        zeros = torch.zeros_like(like)
        scale = StepSize(zeros + start, scalar(_SHARE_MOVED), scalar(1e15), zeros, zeros)
        return Continuous(scale, unit_share=unit_share)

    def draw(self, current: Tensor) -> tuple[Tensor, Tensor]:
        is_unit = torch.rand_like(current) < self.unit_share
        scale = torch.where(is_unit, _UNIT_SPACING, self.scale.value)
        return (self.size * torch.rand_like(current)).floor(), scale * torch.randn_like(current)

    def log_weight(self, values: Tensor) -> float:
        return 0.0

    def updated(self, moved: Tensor) -> Continuous:
        return self._replace(scale=self.scale.updated(moved))


Window = Whole | Nearby | Leap | Continuous
