"""Gibbs steps, which move one block of coordinates while the others stand still."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from .moves import Block, Move
from .state import ONE, Density, PyTree, State, Stats, map_parts, select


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


class Conditional(NamedTuple):
    """The density of a block, with the other coordinates as they are in ``position``."""

    density: Density
    block: Block
    position: Tensor

    def __call__(self, part: Tensor) -> State:
        state = self.density(self.block.put(self.position, part))
        gradient = self.block.take(state.gradient) if len(state.gradient) else state.gradient
        return state._replace(position=part, gradient=gradient)


def given(pytree: PyTree, position: Tensor) -> PyTree:
    """Hold the other coordinates of each conditional density at a position."""
    return map_parts(pytree, Conditional, lambda part: part._replace(position=position))


class WithinGibbs(NamedTuple):
    """Metropolis-within-Gibbs: any transition of one block of coordinates, given the others.

    ``inner`` is built on ``conditional``, and sees a state of the block alone.
    """

    conditional: Conditional
    inner: Any

    def step(self, state: State) -> tuple[WithinGibbs, State, Stats]:
        within, moved, stats = self.step_with_gradient(state)
        return within, moved._replace(gradient=state.gradient), stats

    def step_with_gradient(self, state: State) -> tuple[WithinGibbs, State, Stats]:
        """Take a step, and leave the block's own gradient in the new state."""
        conditional, inner = given(self, state.position)
        # Other blocks have moved, so the gradient is found anew.
        inner, part, stats = inner.step(conditional(conditional.block.take(state.position)))
        moved = part._replace(position=conditional.block.put(state.position, part.position))
        return WithinGibbs(conditional, inner), moved, stats.plus(Stats(evaluations=ONE))
