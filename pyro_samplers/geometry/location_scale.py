"""Coordinates in which locations and scales follow a few hyperparameters."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_SMALL_SIZE = 256  # up to which idle hyperparameters cost next to nothing


class LocationScale(NamedTuple):
    """The transform x = a(θ) + σᵖ c(θ) + σ z, element by element, with σ = exp(s(θ)).

    It puts each element anywhere between centred and non-centred, in either direction (compare
    Gorinova, Moore and Hoffman, arXiv:1906.03028, and Kleppe, arXiv:1806.02068). It leaves the
    hyperparameters θ as they are. The functions a, c and s are linear in 1, in each standardised θ,
    called t, and in √(1 + t²) - 1 for those that set scales. Every method acts on the last axis.
    """

    columns: Tensor  #: of the θ, with those that set scales first
    mean: Tensor  #: of each θ
    spread: Tensor
    location: Tensor  #: the rows of a, for 1 and each t
    shift: Tensor  #: the rows of c, for all the terms
    log_scale: Tensor  #: the rows of s, for each t that sets scales and then for its bend
    is_centred: Tensor  #: 1 where p is 2, as suits a centred element, and 0 where p is 1
    limits: Tensor  #: a row of the least t and one of the greatest, beyond which nothing changes

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Find x, and each coordinate's term of log |det ∂x/∂z|."""
        location, shift, weight, log_scale = self._terms(self._standardised(z))
        return location + log_scale.exp() * (weight * shift + z), log_scale

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Find z, and each coordinate's term of log |det ∂x/∂z|."""
        location, shift, weight, log_scale = self._terms(self._standardised(x))
        return (x - location) / log_scale.exp() - weight * shift, log_scale

    def pullback(self, z: Tensor, gradient: Tensor) -> Tensor:
        """Turn the gradient of log p at x into that of log p + log |det ∂x/∂z| at z."""
        t, count = self._standardised(z), len(self.log_scale) // 2
        _, shift, weight, log_scale = self._terms(t)
        scaled = gradient * log_scale.exp()
        by_scale = (scaled * ((1 + self.is_centred) * weight * shift + z) + 1) @ self.log_scale.T
        by_line, by_bend = ((weight * scaled) @ self.shift[1:].T).split([len(self.mean), count], -1)
        slope_of_bend = t[..., :count] / (1 + t[..., :count] ** 2).sqrt()
        through_scale = by_scale[..., :count] + (by_scale[..., count:] + by_bend) * slope_of_bend
        by_t = (
            gradient @ self.location[1:].T
            + by_line
            + pad(through_scale, (0, len(self.mean) - count))
        )
        is_within = (t > self.limits[0]) & (t < self.limits[1])
        return scaled.index_add(-1, self.columns, by_t * is_within / self.spread)

    def padded(self) -> LocationScale:
        """The same with idle θ added, so that one compiled program serves similar transforms."""
        count, scales = len(self.mean), len(self.log_scale) // 2
        least = 8 if len(self.is_centred) <= _SMALL_SIZE else 4
        width = 1 << (max(count, 2 * scales, least) - 1).bit_length()
        more, more_scales = (0, width - count), (0, 0, 0, width // 2 - scales)
        line, bend = self.shift.split([1 + count, scales])
        return LocationScale(
            pad(self.columns, more),
            pad(self.mean, more),
            pad(self.spread, more, value=1),
            pad(self.location, (0, 0, *more)),
            torch.cat([pad(line, (0, 0, *more)), pad(bend, more_scales)]),
            torch.cat([pad(rows, more_scales) for rows in self.log_scale.split([scales] * 2)]),
            self.is_centred,
            pad(self.limits, more),
        )

    def _standardised(self, point: Tensor) -> Tensor:
        t = (point[..., self.columns] - self.mean) / self.spread
        return t.maximum(self.limits[0]).minimum(self.limits[1])

    def _terms(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Find a, c, σ^(p - 1) and s."""
        scales = t[..., : len(self.log_scale) // 2]
        bends = (1 + scales**2).sqrt() - 1
        location = self.location[0] + t @ self.location[1:]
        shift = self.shift[0] + torch.cat([t, bends], -1) @ self.shift[1:]
        log_scale = torch.cat([scales, bends], -1) @ self.log_scale
        return location, shift, 1 + self.is_centred * (log_scale.exp() - 1), log_scale
