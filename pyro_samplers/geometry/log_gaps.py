"""Stan's coordinates for positive ordered vectors."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .transform import Image


class LogGaps(NamedTuple):
    """The transform from log y₀ and log(yₖ - yₖ₋₁) to Pyro's log y₀ and log log(yₖ / yₖ₋₁).

    In Pyro's coordinates all the others must follow a curve when y₀ nears 0 and they do not.
    """

    columns: Tensor  #: with a row for each vector

    def forward(self, z: Tensor) -> Image:
        log_gaps = z[..., self.columns]
        log_y = log_gaps.logcumsumexp(-1)
        log_ratios = (log_gaps[..., 1:] - log_y[..., :-1]).exp().log1p()
        change = pad(log_ratios.log() - log_gaps[..., 1:], (1, 0))
        return self._image(self._added(z, change), log_gaps, log_y, log_ratios)

    def inverse(self, x: Tensor) -> Image:
        free = x[..., self.columns]
        log_ratios = free[..., 1:].exp()
        log_y = torch.cat([free[..., :1], log_ratios], -1).cumsum(-1)
        log_gaps = log_y + pad((-torch.expm1(-log_ratios)).log(), (1, 0))
        return self._image(self._added(x, log_gaps - free), log_gaps, log_y, log_ratios)

    def _image(self, point: Tensor, log_gaps: Tensor, log_y: Tensor, log_ratios: Tensor) -> Image:
        def pullback(gradient: Tensor) -> Tensor:
            own = gradient[..., self.columns]
            by_log_det = pad(torch.ones_like(log_ratios), (1, 0))
            by_ratios = torch.cat([own[..., :1], (own[..., 1:] - 1) / log_ratios], -1)
            by_y = (by_ratios - pad(by_ratios[..., 1:], (0, 1)) - by_log_det) / log_y.exp()
            by_gaps = by_y.flip(-1).cumsum(-1).flip(-1)
            return self._added(gradient, by_gaps * log_gaps.exp() + by_log_det - own)

        log_slopes = (log_gaps - log_y)[..., 1:] - log_ratios.log()
        return Image(point, log_slopes.sum((-2, -1)), pullback)

    def _added(self, point: Tensor, change: Tensor) -> Tensor:
        return point.index_add(-1, self.columns.flatten(), change.flatten(-2))
