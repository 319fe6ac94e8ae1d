"""Coordinates that take the skew out of a few hyperparameters."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .fit import Fit
from .transform import Image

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

    def forward(self, z: Tensor) -> Image:
        t, power = self._standardised(z)
        log_size = (power * t.abs()).log1p() / power
        return self._image(z, t, log_size.expm1(), power, log_size)

    def inverse(self, x: Tensor) -> Image:
        t, power = self._standardised(x)
        log_size = t.abs().log1p()
        return self._image(x, t, (power * log_size).expm1() / power, power, log_size)

    def _standardised(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The columns, and the power on the side where each lies."""
        t = (point[..., self.columns] - self.mean) / self.spread
        return t, torch.where(t < 0, 2 - self.power, self.power)

    def _image(
        self, point: Tensor, t: Tensor, size: Tensor, power: Tensor, log_size: Tensor
    ) -> Image:
        """Give each t the new ``size``. ``log_size`` is log(1 + |x|), for a standardised x."""
        log_slope = (1 - power) * log_size

        def pullback(gradient: Tensor) -> Tensor:
            by_log_det = (1 - self.power) * (-power * log_size).exp() / self.spread
            change = gradient[..., self.columns] * log_slope.expm1() + by_log_det
            return gradient.index_add(-1, self.columns, change)

        moved = point.index_add(-1, self.columns, (size.copysign(t) - t) * self.spread)
        return Image(moved, log_slope.sum(-1), pullback)


def fit_skew(fit: Fit, columns: Tensor, mean: Tensor, spread: Tensor, count: int) -> Skew:
    """The powers under which the first ``count`` columns have gradients most nearly linear in them.

    Unlike the draws' own skew, that needs no chain that has mixed.
    """
    tried = np.repeat(np.arange(count), len(_POWERS))
    x, g = (torch.from_numpy(rows[:, columns.numpy()[tried]]) for rows in fit[:2])
    places, powers = map(torch.from_numpy, (np.arange(len(tried)), np.tile(_POWERS, count)))
    white, _, pullback = Skew(places, mean[tried], spread[tried], powers).inverse(x)
    z, slope = (rows.numpy() - rows.numpy().mean(0) for rows in (white, pullback(g)))
    correlations = (z * slope).mean(0) / z.std(0) / slope.std(0)
    power = _POWERS[correlations.reshape(count, len(_POWERS)).argmin(1)]
    power = np.pad(power, (0, len(columns) - count), constant_values=1)
    return Skew(columns, mean, spread, torch.from_numpy(power))
