"""A walk in non-centred coordinates. Mixed with centred moves it suits weak and strong data alike.

That is interweaving (Yu and Meng, J. Comput. Graph. Statist. 20, 2011).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .moves import WalkMove
from .state import State


class NonCentredMove(NamedTuple):
    """Move the latents that set scales, holding z = (x - loc) / scale of those that they scale."""

    walk: WalkMove
    standardise: Callable[[Tensor], tuple[Tensor, Tensor]]  # gives z and log |det ∂x/∂z|
    restore: Callable[[Tensor], Tensor]

    def propose(self, state: State) -> Tensor:
        standard, _ = self.standardise(state.position)
        return self.restore(self.walk.propose(state._replace(position=standard)))

    def log_density(self, proposed: State, current: State) -> Tensor:
        # A failed proposal is NaN, which the model should never see.
        return -self.standardise(proposed.position.nan_to_num(0.0, 0.0, 0.0))[1]

    def updated(self, acceptance: Tensor) -> NonCentredMove:
        return self._replace(walk=self.walk.updated(acceptance))
