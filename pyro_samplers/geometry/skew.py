"""Coordinates that take the skew out of a few hyperparameters."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .fit import Fit

# At either end an exponential tail, as of the logarithm of a scale that may be 0, becomes normal.
_POWERS = np.linspace(0.5, 1.5, 9)


class Skew(NamedTuple):
    """The transform whose inverse is Yeo and Johnson's (Biometrika 87, 2000), in some columns.

    For a standardised x ≥ 0 that is z = ((1 + x)^λ - 1) / λ. Below 0 it is mirrored, with 2 - λ.
    """

    columns: Tensor
    mean: Tensor
    spread: Tensor
    power: Tensor  #: λ, which leaves a column as it is if 1

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        t, power = self._standardised(z)
        log_size = (power * t.abs()).log1p() / power
        return self._moved(z, t, log_size.expm1(), (1 - power) * log_size)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        t, power = self._standardised(x)
        log_size = t.abs().log1p()
        return self._moved(x, t, (power * log_size).expm1() / power, (1 - power) * log_size)

    def pullback(self, z: Tensor, gradient: Tensor) -> Tensor:
        t, power = self._standardised(z)
        log_slope = (1 - power) * ((power * t.abs()).log1p() / power)
        by_log_det = (1 - self.power) / (1 + power * t.abs()) / self.spread
        change = gradient[..., self.columns] * log_slope.expm1() + by_log_det
        return gradient.index_add(-1, self.columns, change)

    def _standardised(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The columns, and the power on the side where each lies."""
        t = (point[..., self.columns] - self.mean) / self.spread
        return t, torch.where(t < 0, 2 - self.power, self.power)

    def _moved(
        self, point: Tensor, t: Tensor, size: Tensor, log_det: Tensor
    ) -> tuple[Tensor, Tensor]:
        change = (size.copysign(t) - t) * self.spread
        terms = torch.zeros_like(point).index_add(-1, self.columns, log_det)
        return point.index_add(-1, self.columns, change), terms


def fit_skew(fit: Fit, columns: Tensor, mean: Tensor, spread: Tensor, count: int) -> Skew:
    """The powers under which the first ``count`` columns have gradients most nearly linear in them.

    Unlike the draws' own skew, that needs no chain that has mixed.
    """
    tried = np.repeat(np.arange(count), len(_POWERS))
    x, g = (torch.from_numpy(rows[:, columns.numpy()[tried]]) for rows in fit[:2])
    places, powers = map(torch.from_numpy, (np.arange(len(tried)), np.tile(_POWERS, count)))
    trial = Skew(places, mean[tried], spread[tried], powers)
    white = trial.inverse(x)[0]
    z, slope = (rows.numpy() - rows.numpy().mean(0) for rows in (white, trial.pullback(white, g)))
    correlations = (z * slope).mean(0) / z.std(0) / slope.std(0)
    power = _POWERS[correlations.reshape(count, len(_POWERS)).argmin(1)]
    power = np.pad(power, (0, len(columns) - count), constant_values=1)
    return Skew(columns, mean, spread, torch.from_numpy(power))
