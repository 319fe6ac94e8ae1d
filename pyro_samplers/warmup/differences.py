"""Gradients by finite differences, so that one warm-up serves models with and without them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler import scan
from ..geometry import Fit, Metric, as_torch
from ..transitions import Density, State, scalar
from ..transitions.state import ZERO

# In standard deviations. A long step smooths over rounding, solver noise and small jumps.
_STEP = 0.1


class Differenced(NamedTuple):
    """A density with a forward difference along each of the metric's axes."""

    density: Density
    metric: Metric

    def __call__(self, position: Tensor) -> State:
        state, size = self.density(position), len(position)
        axes = torch.arange(size, dtype=torch.float64, device=position.device)

        def probe(axis: Tensor) -> tuple[Tensor, Tensor]:
            shift = self.metric.colour((axes == axis).double() * _STEP)
            return axis + 1, self.density(position + shift).log_density

        _, ahead = scan(scalar(size), size, probe, ZERO)
        slopes = (ahead - state.log_density) / _STEP + _STEP / 2  # the curvature is about 1
        slopes = torch.where(slopes.isfinite(), slopes, 0.0)
        return state._replace(gradient=self.metric.colour_gradient(slopes))

    def fitted(self, fit: Fit) -> Differenced:
        return Differenced(self.density, as_torch(fit.metric, self.metric[0].device))
