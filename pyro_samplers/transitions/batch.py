"""Many chains of one transition, moved as one batch."""

from __future__ import annotations

from ..compiler import call_stacked, repeat
from .state import State, Stats, Transition, advance


def step_batch(transition: Transition, states: State, count: int = 1) -> tuple[State, Stats]:
    """Make ``count`` steps from each row of ``states``, each chain with noise of its own.

    The transition's density must suit ``torch.vmap``: one of a ``CompiledModel`` on the torch
    back end, or one that takes its gradient by ``torch.func``. What the transition learns is
    dropped. The statistics are sums over the steps, with a row for each chain.
    """

    def steps(transition: Transition, state: State) -> tuple[State, Stats]:
        return repeat(count, advance, (transition, state, Stats()))[1:]

    return call_stacked(steps, transition, states)
