"""A step size that seeks a given acceptance rate."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler import known
from .state import NEVER, ZERO, scalar

# Near the usual targets, acceptance falls by about 1/2 for each unit of log step size.
_GAIN = 2.0


class StepSize(NamedTuple):
    """A step size, ``value``, that adapts to a target acceptance rate until warm-up freezes it.

    It follows Robbins-Monro on the logarithm, by Kesten's rule (Ann. Math. Statist. 29, 1958).

    The gain falls only when the error changes sign, so a step that is far off moves quickly.
    """

    value: Tensor
    target: Tensor
    ceiling: Tensor
    reversals: Tensor = ZERO  # infinite once frozen
    last_error: Tensor = ZERO

    @staticmethod
    def seeking(value: float, target: float, ceiling: float = 1e100) -> StepSize:
        """Make a step size that starts at ``value`` and seeks the acceptance rate ``target``."""
        return StepSize(scalar(value), scalar(target), scalar(ceiling))

    @staticmethod
    def fixed(value: float) -> StepSize:
        """Make a step size that never changes."""
        return StepSize.seeking(value, 0.5, value).frozen()

    @property
    def is_frozen(self) -> bool:
        return math.isinf(self.reversals)

    def updated(self, acceptance: Tensor) -> StepSize:
        """Return the step size after a step that had this acceptance probability."""
        if not self.reversals.dim() and known(self.reversals.isinf()):
            return self
        error = acceptance - self.target
        reversals = self.reversals + (error * self.last_error < 0)
        value = self.value * torch.exp(_GAIN * error / (1 + reversals))
        value = value.clamp(min=1e-100).minimum(self.ceiling)
        return StepSize(value, self.target, self.ceiling, reversals, error)

    def restarted(self, value: float, reversals: float = 0) -> StepSize:
        if self.is_frozen:
            return self
        return self._replace(value=scalar(value), reversals=scalar(reversals))

    def frozen(self) -> StepSize:
        return self._replace(reversals=self.reversals + NEVER)
