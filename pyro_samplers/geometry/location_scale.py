"""Coordinates in which locations and scales follow a few hyperparameters."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .transform import Image

_SMALL_SIZE = 256  # up to which idle hyperparameters cost next to nothing
_LARGE_SIZE = 1024  # beyond which they cost more than compiling does
_MOST_LOG_RATIO = 600.0  # so that its exponential is finite


class _Terms(NamedTuple):
    """The parts of a ``LocationScale`` at one value of its hyperparameters."""

    t: Tensor
    location: Tensor  # a
    offset: Tensor  # w c
    weight: Tensor  # w
    log_scale: Tensor
    scale: Tensor  # σ
    share: Tensor  # sigmoid(u)


class LocationScale(NamedTuple):
    """The transform x = a + σ (w c + z), element by element, with log σ = s + g log(1 + exp u).

    It leaves the hyperparameters θ as they are, and a, c, s and u are linear in them. With g = -1/2
    these are the conditional mean and scale of a normal prior and likelihood, whose precisions have
    the ratio exp u. There w is σ for a centred element and √sigmoid(u) for a non-centred one. So
    each element lies anywhere between the two, in either direction (compare Gorinova, Moore and
    Hoffman, arXiv:1906.03028, and Kleppe, arXiv:1806.02068). Every method acts on the last axis.
    """

    columns: Tensor  #: of the θ, with those that set scales first
    mean: Tensor  #: of each θ
    spread: Tensor
    location: Tensor  #: the rows of a, for 1 and each standardised θ, which is called t
    shift: Tensor  #: the same for c
    log_scale: Tensor  #: the rows of s, for 1 and each t that sets scales
    log_ratio: Tensor  #: the same for u
    gain: Tensor  #: g
    is_centred: Tensor  #: 1 or 0
    limits: Tensor  #: a row of the least t and one of the greatest, beyond which nothing changes

    def forward(self, z: Tensor) -> Image:
        at = self._terms(z)
        x = at.location + at.scale * (at.offset + z)
        return Image(x, at.log_scale.sum(-1), partial(self._pullback, at, z))

    def inverse(self, x: Tensor) -> Image:
        at = self._terms(x)
        z = (x - at.location) / at.scale - at.offset
        return Image(z, at.log_scale.sum(-1), partial(self._pullback, at, z))

    @property
    def scales(self) -> int:
        """How many of the θ set scales."""
        return len(self.log_scale) - 1

    def padded(self) -> LocationScale:
        """The same with idle θ added, so that one compiled program serves similar transforms."""
        if len(self.gain) > _LARGE_SIZE:
            return self
        count, least = len(self.mean), 8 if len(self.gain) <= _SMALL_SIZE else 4
        width = 1 << (max(count, 2 * self.scales, least) - 1).bit_length()
        more, more_scales = (0, width - count), (0, 0, 0, width // 2 - self.scales)
        return self._replace(
            columns=pad(self.columns, more),
            mean=pad(self.mean, more),
            spread=pad(self.spread, more, value=1),
            location=pad(self.location, (0, 0, *more)),
            shift=pad(self.shift, (0, 0, *more)),
            log_scale=pad(self.log_scale, more_scales),
            log_ratio=pad(self.log_ratio, more_scales),
            limits=pad(self.limits, more),
        )

    def standardised(self, point: Tensor) -> Tensor:
        """Find t, within its limits."""
        t = (point[..., self.columns] - self.mean) / self.spread
        return t.maximum(self.limits[0]).minimum(self.limits[1])

    def _terms(self, point: Tensor) -> _Terms:
        t = self.standardised(point)
        a, c, s, u = (
            rows[0] + t[..., : len(rows) - 1] @ rows[1:]
            for rows in (self.location, self.shift, self.log_scale, self.log_ratio)
        )
        root = (u.clamp(max=_MOST_LOG_RATIO) / 2).exp()
        total = 1 + root**2
        log_scale, root_share = s + self.gain * total.log(), root / total.sqrt()
        scale = log_scale.exp()
        weight = torch.where(self.is_centred > 0, scale, root_share)
        return _Terms(t, a, weight * c, weight, log_scale, scale, root_share**2)

    def _pullback(self, at: _Terms, z: Tensor, gradient: Tensor) -> Tensor:
        scaled = gradient * at.scale
        by_scale = scaled * ((1 + self.is_centred) * at.offset + z) + 1
        by_u = by_scale * self.gain * at.share
        by_u = by_u + scaled * at.offset * (1 - self.is_centred) * (1 - at.share) / 2
        through_scale = by_scale @ self.log_scale[1:].T + by_u @ self.log_ratio[1:].T
        by_t = (
            gradient @ self.location[1:].T
            + (at.weight * scaled) @ self.shift[1:].T
            + pad(through_scale, (0, len(self.mean) - self.scales))
        )
        is_within = (at.t > self.limits[0]) & (at.t < self.limits[1])
        return scaled.index_add(-1, self.columns, by_t * is_within / self.spread)
