"""A change of coordinates."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Transform(NamedTuple):
    """A bijection x = T(z), from other coordinates to a chain's positions.

    Each direction gives a point and ``log_det``, since one run of a model finds both. Either way,
    ``log_det`` is a vector of terms whose sum is log |det ∂x/∂z|.
    """

    forward: Callable[[Tensor], tuple[Tensor, Tensor]]  #: from z to x and ``log_det``
    inverse: Callable[[Tensor], tuple[Tensor, Tensor]]  #: from x to z and ``log_det``
