"""The Metropolis-Hastings test (Hastings, Biometrika 57, 1970)."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .moves import Move
from .state import ONE, Density, State, Stats, acceptance_of, choose


class Metropolis(NamedTuple):
    """Accept x' ~ q(· | x) with probability min(1, p(x') q(x | x') / (p(x) q(x' | x)))."""

    density: Density
    move: Move

    def log_ratio(self, proposed: State, current: State) -> Tensor:
        forward = proposed.log_density - self.move.log_density(proposed, current)
        return forward - (current.log_density - self.move.log_density(current, proposed))

    def step(self, state: State) -> tuple[Metropolis, State, Stats]:
        proposed = self.density(self.move.propose(state))
        acceptance = acceptance_of(self.log_ratio(proposed, state))
        moved = Metropolis(self.density, self.move.updated(acceptance))
        return moved, choose(acceptance, proposed, state), Stats(ONE, acceptance, ONE)
