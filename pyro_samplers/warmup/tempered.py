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
from .components import component_peaks
from .ladder import raised, respaced
from .schedule import Schedule, WarmupConfig, exploration, tuning
from .search import ModeSearch
from .thinning import FinalWindows
from .windows import estimate_of

_WINDOWS = (16, 8, 8, 4)  # the ladder's, each as a divisor of the steps
_SNAPSHOTS = 4  # of the replicas, in each window


def tempered_schedule(
    config: WarmupConfig, chain: ChainState, starts: Tensor, length: int | None
) -> Schedule:
    """``starts`` are for finding modes, and ``length`` is the ladder's, if the user gave one."""
    peaks = component_peaks(Runner(config.compiled), chain.state.position)
    builder = _LadderBuilder(config, chain.transition, starts.numpy(force=True), peaks, length)
    tuned = tuning(config, uses_gradient=False)  # none leads from one mode to another
    if config.is_discrete.all():
        return builder.around_the_chain, *tuned
    return *exploration(config, chain.state), builder.among_modes, *tuned


class _LadderBuilder(NamedTuple):
    """The stages that give a chain a tuned ladder."""

    config: WarmupConfig
    untuned: Ladder
    starts: np.ndarray
    peaks: np.ndarray  # of a mixture's components
    length: int | None

    def around_the_chain(self, runner: Runner, chain: ChainState) -> ChainState:
        """Discrete sites cannot be optimised, so the ladder itself has to find the modes."""
        chain, draws = self._tuned_kernel(runner, chain, self.untuned.kernel, chain.state.position)
        mode = Mode(draws.mean(0), Diagonal(draws.std(0)), 0.0, draws)
        return self._spaced(runner, chain, [mode])[0]

    def among_modes(self, runner: Runner, chain: ChainState) -> ChainState:
        """Search for modes, and again from where the replicas of a first ladder go."""
        config, fit = self.config, estimate_of(chain)
        search = ModeSearch(runner, chain, config.explored, config.steps, fit, config.sweeps)
        search.look_from(self.peaks)
        search.look_widely(self.starts)
        chain, visited = self._covering(runner, search)
        search.chain = chain
        if search.look_from(visited[:: len(visited) // len(self.starts) + 1]):
            return self._covering(runner, search)[0]
        return chain._replace(warmup=search.chain.warmup)

    def _covering(self, runner: Runner, search: ModeSearch) -> tuple[ChainState, np.ndarray]:
        kernel = hooks.fitted(self.untuned.kernel, search.current_mode)
        position = search.chain.state.position.new_tensor(search.modes[0].draws[-1])
        chain, _ = self._tuned_kernel(runner, search.chain, kernel, position)
        return self._spaced(runner, chain, search.modes)

    def _tuned_kernel(
        self, runner: Runner, chain: ChainState, kernel: Transition, position: Tensor
    ) -> tuple[ChainState, np.ndarray]:
        """Tune it in one mode, lest a narrow one shorten its steps for all. Also returns draws."""
        length = max(self.config.steps // 4, 20)
        chain = chain._replace(transition=kernel, state=runner.compiled.density(position))
        chain = run_stages(runner, chain, FinalWindows(length, 4, self.config.is_discrete))
        chain, trace = run_window(runner, chain, length)
        return chain._replace(transition=hooks.frozen(chain.transition)), trace.states.position

    def _spaced(
        self, runner: Runner, chain: ChainState, modes: Sequence[Mode]
    ) -> tuple[ChainState, np.ndarray]:
        """Put a ladder around the chain's kernel, and space it. Also gives where replicas went."""
        position, compiled, visited = chain.state.position, runner.compiled, []
        spread = 2 * np.quantile(np.abs(self.starts - np.median(self.starts, 0)), 0.8, axis=0)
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
