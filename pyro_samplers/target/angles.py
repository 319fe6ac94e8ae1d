"""Circular latents as angles. Positions cut the circle open, which may split a mode in two."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from .constraints.bijections import Between, Bijection, Circle, wrap_angle
from .model import ModelTarget

_OFFSET = Between(-math.pi, math.pi)


class Angles:
    """Coordinates in which the circular ones of ``sites``, the ``walked``, have no cut."""

    is_tied = False

    def __init__(self, target: ModelTarget, sites: Collection[str]) -> None:
        self.walked = [
            name
            for name, bijection in target.bijections.items()
            if name in sites and _is_circular(bijection)
        ]
        layout = target.unconstrained
        self._is_angle = torch.zeros(layout.size, dtype=torch.bool, device=target.device)
        for name in self.walked:
            self._is_angle[layout.spans[name]] = True

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Find x, and each coordinate's term of log |det ∂x/∂z|."""
        position = torch.where(self._is_angle, _OFFSET.inverse(wrap_angle(z)), z)
        return position, self.inverse(position)[1]

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Find z, and each coordinate's term of log |det ∂x/∂z|."""
        angles, log_slopes = _OFFSET.forward(position)
        log_det = torch.where(self._is_angle, -log_slopes, 0.0)
        return torch.where(self._is_angle, angles, position), log_det


def _is_circular(bijection: Bijection) -> bool:
    """Whether a site is an angle.

    An interval of one turn is taken for a phase. If it is none, the walk is still valid.
    """
    if isinstance(bijection, Between):
        turns = torch.as_tensor(bijection.upper - bijection.lower) / math.tau
        return bool(((turns - 1).abs() < 0.01).all())
    return isinstance(bijection, Circle)
