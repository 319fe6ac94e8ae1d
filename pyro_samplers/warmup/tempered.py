"""Warm-up for parallel tempering: find the modes, then tune the kernel and the ladder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..chains.runner import Runner
from ..chains.state import ChainState
from ..geometry import Diagonal
from ..transitions import Transition, hooks
from ..transitions.modes import Mode
from ..transitions.tempering import Ladder
from .adaptation import run_stages, run_window
from .ladder import raised, respaced
from .modes.search import Basin, find_modes
from .modes.starts import widened
from .schedule import Schedule, WarmupConfig, exploration, tuning
from .thinning import FinalWindows

_WINDOWS = (16, 8, 8, 4)  # the ladder's, each as a divisor of the steps
_MOST_STARTS = 4096
_SNAPSHOTS = 4  # of the replicas, in each window


def tempered_schedule(config: WarmupConfig, chain: ChainState, length: int | None) -> Schedule:
    """``length`` is the ladder's, if the user gave one."""
    count = min(max(config.steps // 2, 8), _MOST_STARTS)
    dispersed = config.compiled.target.draw_dispersed(count)
    starts = widened(config.compiled, dispersed, chain.state.position)
    builder = _LadderBuilder(config, chain.transition, dispersed.numpy(force=True), starts, length)
    tuned = tuning(config, uses_gradient=False)  # none leads from one mode to another
    if config.is_discrete.all():
        return builder.around_the_chain, *tuned
    return *exploration(config, chain.state), builder.among_modes, *tuned


class _LadderBuilder(NamedTuple):
    """The stages that give a chain a tuned ladder."""

    config: WarmupConfig
    untuned: Ladder
    dispersed: np.ndarray
    starts: np.ndarray  # of the search for modes
    length: int | None

    def around_the_chain(self, runner: Runner, chain: ChainState) -> ChainState:
        """Discrete sites cannot be optimised, so the ladder itself has to find the modes."""
        chain, draws = self._tuned_kernel(runner, chain, self.untuned.kernel, chain.state.position)
        mode = Mode(draws.mean(0), Diagonal(draws.std(0)), 0.0, draws)
        return self._spaced(runner, chain, [mode])[0]

    def among_modes(self, runner: Runner, chain: ChainState) -> ChainState:
        """Search for modes, and again from where the replicas of a first ladder go."""
        modes = find_modes(runner, chain, self.starts, is_thorough=True)
        covering, visited = self._covering(runner, modes)
        starts = visited[:: len(visited) // len(self.dispersed) + 1]
        more = find_modes(runner, chain, starts, is_thorough=True, known=modes)
        is_new = [all(mode is not old for old in modes) for mode in more]
        return self._covering(runner, more)[0] if any(is_new) else covering

    def _covering(self, runner: Runner, basins: list[Basin]) -> tuple[ChainState, np.ndarray]:
        kernel, chain = hooks.fitted(self.untuned.kernel, basins[0].fit), basins[0].chain
        chain, _ = self._tuned_kernel(runner, chain, kernel, chain.state.position)
        return self._spaced(runner, chain, [basin.as_mode(runner) for basin in basins])

    def _tuned_kernel(
        self, runner: Runner, chain: ChainState, kernel: Transition, position: Tensor
    ) -> tuple[ChainState, np.ndarray]:
        """Tune it in one mode, lest a narrow one shorten its steps for all. Also returns draws."""
        length = max(self.config.steps // 4, 20)
        chain = chain._replace(transition=kernel, state=runner.compiled.density(position))
        chain = run_stages(runner, chain, FinalWindows(length, 4, self.config.is_discrete, False))
        chain, trace = run_window(runner, chain, length)
        return chain._replace(transition=hooks.frozen(chain.transition)), trace.states.position

    def _spaced(
        self, runner: Runner, chain: ChainState, modes: Sequence[Mode]
    ) -> tuple[ChainState, np.ndarray]:
        """Put a ladder around the chain's kernel, and space it. Also gives where replicas went."""
        position, compiled, visited = chain.state.position, runner.compiled, []
        offsets = self.dispersed - np.median(self.dispersed, 0)
        spread = 2 * np.quantile(np.abs(offsets), 0.8, axis=0)
        spread[self.config.is_discrete] = np.inf  # as no optimiser has gone further
        parts = self.untuned._replace(kernel=chain.transition)
        ladder = raised(parts, compiled.target, position, modes, spread, self.length)
        chain = chain._replace(transition=ladder, state=compiled.density(position), thinning=1)
        for divisor in _WINDOWS:
            for _ in range(_SNAPSHOTS):
                chain, _ = run_window(
                    runner, chain, self.config.steps // (divisor * _SNAPSHOTS) + 1
                )
                visited.append(chain.transition.replicas.position.numpy(force=True))
            chain = chain._replace(transition=respaced(chain.transition))
        return chain, np.concatenate(visited)
