"""A Gibbs step: a draw from an exact conditional needs no test."""

from __future__ import annotations

import math
from typing import NamedTuple

from .moves import Move
from .state import ONE, Density, State, Stats, select


class ConditionalDraw(NamedTuple):
    """A Gibbs step, which draws a block from its exact conditional.

    A draw of zero density shows that the conditional is wrong. It counts as a divergence.
    """

    density: Density
    move: Move

    def step(self, state: State) -> tuple[ConditionalDraw, State, Stats]:
        drawn = self.density(self.move.propose(state))
        possible = drawn.log_density > -math.inf
        stats = Stats(ONE, possible.double(), ONE, (~possible).double())
        return self, select(possible, drawn, state), stats
