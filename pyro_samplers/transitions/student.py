"""A multivariate Student-t, fitted to serve as a proposal."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import gammaln
from torch import Tensor

from ..geometry import Fit, Metric, as_numpy, as_torch, identity_like
from .state import ONE, ZERO, scalar

_FREEDOMS = np.array([3.0, 5.0, 8.0, 14.0, 25.0])
_WIDTHS = np.array([0.9, 1.0, 1.1, 1.25, 1.45, 1.7, 2.1])


def student_noise(like: Tensor, df: Tensor) -> Tensor:
    return torch.randn_like(like) * (df / chi_squared(df)).sqrt()


def _log_constant(df: float, size: int) -> float:
    return math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(math.pi * df)


def chi_squared(df: Tensor) -> Tensor:
    return 2 * torch._standard_gamma(df / 2)


class Student(NamedTuple):
    """A multivariate Student-t: centre + width A z, for the metric's A and a standard t vector z.

    Change it with ``reshaped``, which keeps the last two fields right.
    """

    centre: Tensor
    metric: Metric
    df: Tensor
    width: Tensor
    learns_df: bool
    log_det: Tensor  #: log |det (width A)|
    log_constant: Tensor  #: what normalises ``log_density``

    @staticmethod
    def standard(like: Tensor, df: float | None) -> Student:
        centre, metric = torch.zeros_like(like), identity_like(like)
        log_constant = scalar(_log_constant(df or 5, len(like)))
        return Student(centre, metric, scalar(df or 5), ONE, df is None, ZERO, log_constant)

    def reshaped(self, **changes: Any) -> Student:
        new, size = self._replace(**changes), len(self.centre)
        log_det = as_numpy(new.metric).log_volume() + size * math.log(new.width)
        log_constant = _log_constant(float(new.df), size) - log_det
        return new._replace(log_det=scalar(log_det), log_constant=scalar(log_constant))

    def colour(self, z: Tensor) -> Tensor:
        return self.centre + self.width * self.metric.colour(z)

    def whiten(self, x: Tensor) -> Tensor:
        return self.metric.whiten(x - self.centre) / self.width

    def log_density(self, x: Tensor) -> Tensor:
        """The log density without its constant."""
        return -(self.df + len(x)) / 2 * torch.log1p(self.whiten(x).square().sum() / self.df)

    def log_prob(self, x: Tensor) -> Tensor:
        return self.log_density(x) + self.log_constant

    def matching(self, fit: Fit) -> Student:
        """Take the tails and width under which the draws' importance weights have least mean.

        That mean estimates 1 + χ²(target, proposal), up to the target's normalising constant.
        """
        centre, metric, size = fit.centre(), fit.covering(), len(self.centre)
        radii = np.square(metric.whiten(fit.positions - centre)).sum(1)
        freedoms = _FREEDOMS * max(1, size / 8) ** np.linspace(0, 1, len(_FREEDOMS))
        df = (freedoms if self.learns_df else np.array([float(self.df)]))[:, None, None]
        width = _WIDTHS[:, None]
        log_constant = gammaln((df + size) / 2) - gammaln(df / 2) - size / 2 * np.log(df * width**2)
        log_weights = fit.log_densities - log_constant
        log_weights += (df + size) / 2 * np.log1p(radii / (df * width**2))
        peak = log_weights.max(-1)
        cost = peak + np.log(np.exp(log_weights - peak[..., None]).sum(-1))
        row, column = np.unravel_index(np.nan_to_num(cost, nan=math.inf).argmin(), cost.shape)
        return self.reshaped(
            centre=self.centre.new_tensor(centre),
            metric=as_torch(metric, self.centre.device),
            df=scalar(df[row].item()),
            width=scalar(_WIDTHS[column]),
        )
