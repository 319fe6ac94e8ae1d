"""The phases of warm-up in order, and how long each may take."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ..chain import Chain, Trace
from ..transitions import Density, adapt
from .explore import Explorer
from .settle import settle

_CELLS_SHOWN_PER_ROUND = 2**17


class WarmUp:
    """The work grows with ``steps``, up to what a fit can use, but follows the chain's needs."""

    def __init__(self, chain: Chain, steps: int) -> None:
        self.chain, self.steps = chain, steps
        self.draws_made = 0
        self._values: list[np.ndarray] = []

    def run(
        self, own: Density, with_gradient: Density | None, rivals: Tensor, thinning: int | None
    ) -> None:
        """``own`` is the density that the chain's transition uses."""
        chain, transition, steps = self.chain, self.chain.transition, self.steps
        explorer = Explorer(chain, self._round, with_gradient or own, with_gradient is not None)
        fit = explorer.scout(chain.state.position, budget=4 * steps)
        fit = explorer.challenge(fit, rivals, budget=2 * steps)
        # A gradient by differences costs an evaluation for each dimension.
        count = max(steps // (10 if with_gradient else 30), min(steps, 24 + explorer.size // 2), 12)
        fit = explorer.refine(fit, [count, 3 * count])
        chain.transition, chain.state = adapt(transition, "fitted", fit), own(chain.state.position)
        settle(chain, self._round, max(steps // 4, min(steps, 100), 20), thinning)

    def draws(self) -> np.ndarray:
        """Values from all the rounds in order, ending where the chain now is."""
        return np.concatenate([*self._values, self.chain.state.values.numpy(force=True)[None]])

    def _round(self, count: int) -> Trace:
        trace = self.chain.run(count)
        values = trace.states.values
        self.draws_made += count
        self._values.append(values[:: values.size // _CELLS_SHOWN_PER_ROUND + 1].copy())
        return trace
