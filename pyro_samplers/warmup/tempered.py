"""Warm-up for parallel tempering: find the modes, then tune the kernel and the ladder."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..chains.chain import Chain
from ..geometry import Diagonal, Fit
from ..transitions import adapt
from ..transitions.modes import Mode
from ..transitions.tempering import Ladder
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

    def _prepare(self) -> None:
        ladder, target = self.chain.transition, self.chain.problem.target
        assert isinstance(ladder, Ladder)
        fit = None if target.is_discrete.all() else self._explore()
        if fit is None or target.discrete:  # there is no climbing, so the ladder alone finds modes
            ladder, positions = self._with_tuned_kernel(ladder, fit)
            scale = np.maximum(positions.std(0), target.is_discrete.numpy(force=True) + 1e-100)
            self._raise(ladder, [Mode(positions.mean(0), Diagonal(scale), log_mass=0.0)])
        else:
            self._raise_among_modes(ladder, fit)

    def _uses_gradient(self) -> bool:
        """None leads from one mode to another."""
        return False

    def _raise_among_modes(self, ladder: Ladder, fit: Fit) -> None:
        """Search before the ladder is raised, and again from where its replicas go."""
        chain = self.chain
        search = ModeSearch(chain, self._round, ladder.density, self.steps, fit)
        search.look_widely(self.starts)
        visited = self._raise(self._with_tuned_kernel(ladder, search.home)[0], search.modes)
        home = chain.transition, chain.state
        if search.look_from(visited[:: len(visited) // len(self.starts) + 1]):
            self._raise(self._with_tuned_kernel(ladder, search.home)[0], search.modes)
        else:
            chain.transition, chain.state = home

    def _with_tuned_kernel(self, ladder: Ladder, fit: Fit | None) -> tuple[Ladder, np.ndarray]:
        """Tune it in one mode, lest a narrow one shorten its steps for all. Also returns draws."""
        chain, position, count = self.chain, self.chain.state.position, max(self.steps // 4, 20)
        if fit is not None and fit.columns is None:
            position = position.new_tensor(fit.positions[-1])
        chain.transition = ladder.kernel if fit is None else adapt(ladder.kernel, "fitted", fit)
        chain.state = chain.problem.density(position)
        settle(chain, self._round, count, most_thinning=4)
        positions = self._round(count).states.position
        return ladder._replace(kernel=adapt(chain.transition, "frozen")), positions

    def _raise(self, ladder: Ladder, modes: Sequence[Mode]) -> np.ndarray:
        """Give the chain a ladder, and space its rungs. Returns where the replicas went."""
        chain, position = self.chain, self.chain.state.position
        spread = 2 * np.quantile(np.abs(self.starts - np.median(self.starts, 0)), 0.8, axis=0)
        spread = spread if ladder.jump else spread + np.inf  # as no search has gone further
        ladder = raised(ladder, chain.problem.target, position, modes, spread, self.length)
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
