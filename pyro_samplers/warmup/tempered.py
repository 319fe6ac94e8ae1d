"""Warm-up for parallel tempering: find the modes, then tune the kernel and the ladder."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..chains.chain import Chain
from ..geometry import Diagonal
from ..transitions import Transition, adapt
from ..transitions.modes import Mode
from ..transitions.tempering import Ladder
from .components import component_peaks
from .ladder import raised, respaced
from .schedule import Means, WarmUp
from .search import ModeSearch
from .settle import settle

_ROUNDS = (16, 8, 8, 4)  # the ladder's, each as a divisor of the steps
_SNAPSHOTS = 4  # of the replicas, in each round


class TemperedWarmUp(WarmUp):
    """``starts`` are dispersed positions to climb from, and ``length`` the ladder's, if given."""

    def __init__(self, chain: Chain, means: Means, starts: Tensor, length: int | None) -> None:
        super().__init__(chain, means)
        self.starts, self.length = starts.numpy(force=True), length
        self._peaks = component_peaks(chain, means.with_gradient if means.steps else None)

    def _prepare(self) -> None:
        chain, ladder = self.chain, self.chain.transition
        assert isinstance(ladder, Ladder)
        if chain.problem.target.is_discrete.all():  # nothing climbs, so the ladder finds the modes
            ladder, draws = self._with_tuned_kernel(ladder, ladder.kernel, chain.state.position)
            self._raise(ladder, [Mode(draws.mean(0), Diagonal(draws.std(0)), 0.0, draws)])
            return
        fit = self._explore()
        density = self.means.with_gradient or self.means.own
        search = ModeSearch(chain, self._round, density, self.steps, fit, self.means.sweeps)
        search.look_from(self._peaks)
        search.look_widely(self.starts)
        visited = self._raise_among(search, ladder)
        home = chain.transition, chain.state
        if search.look_from(visited[:: len(visited) // len(self.starts) + 1]):
            self._raise_among(search, ladder)
        else:
            chain.transition, chain.state = home

    def _uses_gradient(self) -> bool:
        """None leads from one mode to another."""
        return False

    def _raise_among(self, search: ModeSearch, ladder: Ladder) -> np.ndarray:
        kernel = adapt(ladder.kernel, "fitted", search.home)
        position = self.chain.state.position.new_tensor(search.modes[0].draws[-1])
        return self._raise(self._with_tuned_kernel(ladder, kernel, position)[0], search.modes)

    def _with_tuned_kernel(
        self, ladder: Ladder, kernel: Transition, position: Tensor
    ) -> tuple[Ladder, np.ndarray]:
        """Tune it in one mode, lest a narrow one shorten its steps for all. Also returns draws."""
        chain, count = self.chain, max(self.steps // 4, 20)
        chain.transition, chain.state = kernel, chain.problem.density(position)
        settle(chain, self._round, count, most_thinning=4)
        draws = self._round(count).states.position
        return ladder._replace(kernel=adapt(chain.transition, "frozen")), draws

    def _raise(self, ladder: Ladder, modes: Sequence[Mode]) -> np.ndarray:
        """Give the chain a ladder, and space its rungs. Returns where the replicas went."""
        chain, position, target = self.chain, self.chain.state.position, self.chain.problem.target
        spread = 2 * np.quantile(np.abs(self.starts - np.median(self.starts, 0)), 0.8, axis=0)
        spread[target.is_discrete.numpy(force=True)] = np.inf  # as no climb has gone further
        ladder = raised(ladder, target, position, modes, spread, self.length)
        chain.transition, chain.state = ladder, chain.problem.density(position)
        chain.thinning, visited = 1, []
        for divisor in _ROUNDS:
            for _ in range(_SNAPSHOTS):
                self._round(self.steps // (divisor * _SNAPSHOTS) + 1)
                assert isinstance(chain.transition, Ladder)
                ladder = chain.transition
                visited.append(ladder.replicas.position.numpy(force=True))
            chain.transition = respaced(ladder)
        return np.concatenate(visited)
