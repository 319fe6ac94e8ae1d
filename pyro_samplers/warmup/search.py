"""The search for a posterior's modes, which optimises from many starts and fits each peak."""

from __future__ import annotations

import numpy as np

from ..chains.runner import Runner
from ..chains.state import ChainState
from ..geometry import Fit, Metric
from ..transitions import Density, Transition
from ..transitions.modes import Mode
from .adaptation import run_stages, run_window
from .constants import DIFFERENCE, NEGLIGIBLE_LOG_MASS, RESTART_DRAWS_PER_STEP
from .explorer import start_exploring
from .peaks import continuous_block, is_same_peak, maximise_from
from .windows import InitialWindows, SlowWindows, estimate_of

_MOST_MODES = 32
_LABEL_DRAWS = 64
_ALONG_A_LINE = np.outer([1, -1], 2 ** np.arange(-2, 7, 0.5)).ravel()


class ModeSearch:
    """The modes found so far. ``chain`` does the exploring, and stands wherever that ended.

    A model with discrete latents needs ``sweeps``, and a chain that has just made the first fit.
    """

    def __init__(
        self,
        runner: Runner,
        chain: ChainState,
        density: Density,
        steps: int,
        first: Fit,
        sweeps: Transition | None = None,
    ) -> None:
        self.runner, self.chain, self.density, self.steps = runner, chain, density, steps
        self._sweeps, self._block = sweeps, continuous_block(runner.compiled.target)
        self._first = self._mode_of(first), first
        self._found = [self._first]  # the heaviest first
        self._peaks: list[np.ndarray] = []  # those that were fitted, in vain or not
        #: The place, level and metric of those whose fits did not wander off.
        self._settled: list[tuple[np.ndarray, float, Metric]] = []

    @property
    def current_mode(self) -> Fit:
        """The first fit, which is the most thorough, unless its mode has proved negligible."""
        return self._current_mode()[1]

    @property
    def modes(self) -> list[Mode]:
        """Those of some mass, with the chain's own first."""
        heaviest, current_mode = self._found[0][0], self._current_mode()[0]
        least = heaviest.log_mass - 3 * NEGLIGIBLE_LOG_MASS - len(current_mode.centre) / 4
        others = [
            mode
            for mode, _ in self._found
            if mode is not current_mode and not mode.log_mass < least
        ]
        return [current_mode, *others][:_MOST_MODES]

    def look_widely(self, dispersed: np.ndarray) -> None:
        """Every other start is uniform near the origin. Those are spread up to 64 times as far."""
        factors = np.ones(len(dispersed))
        factors[::2] = 2.0 ** (np.arange(len(factors[::2])) % 13 / 2)
        is_discrete = self.runner.compiled.target.is_discrete.numpy(force=True)
        labels = np.resize(dispersed[1::2], dispersed.shape)  # only those from the prior are whole
        self.look_from(np.where(is_discrete, labels, dispersed * factors[:, None]))
        # Random starts miss a narrow basin in many dimensions, so try where symmetry puts one:
        # opposite a known mode, where all coordinates are equal, and on the axes.
        size, most = dispersed.shape[1], len(dispersed) // len(_ALONG_A_LINE)
        centres = [mode.draws.mean(0) for mode in self.modes]
        lines = [np.ones(size), *centres[: most // 2], *np.eye(min(size, most), size)][:most]
        along = [factor * line for line in lines for factor in _ALONG_A_LINE]
        starts = np.stack([-centre for centre in centres] + along)
        self.look_from(np.where(is_discrete, np.resize(labels, starts.shape), starts))

    def look_from(self, starts: np.ndarray) -> bool:
        """Returns whether a new mode was found."""
        if not len(starts):
            return False
        known, columns = len(self._found), self._block.columns
        size, evaluations = len(columns), min(10 + self.steps // 10, 200)
        has_gradient = len(self.density(self.chain.state.position).gradient) > 0
        metric, difference = self.current_mode.metric, None if has_gradient else DIFFERENCE
        peaks, log_densities, _ = maximise_from(
            self.runner, self.density, metric, starts, evaluations, difference
        )
        # A peak that is far lower may yet hold more mass, if it is wider.
        lowest = self.current_mode.log_densities.mean() - 25 - 7 * size
        for index in np.argsort(-log_densities):
            if len(self._peaks) >= min(2 * _MOST_MODES, 2 + self.steps // 15):
                break
            top = peaks[index, columns]
            level = log_densities[index] - size / 2  # of a Gaussian's draws
            if level > lowest and not self._is_known(top, level, self._peaks):
                self._peaks.append(top)
                fit = self.fit_from(peaks[index])
                if not self._is_known(fit.centre(), fit.log_densities.mean(), []):
                    self._found.append((self._mode_of(fit), fit))
                if is_same_peak(top, np.median(fit.positions, 0), fit.metric):
                    self._settled.append((top, level, fit.metric))
        self._found.sort(key=lambda found: -found[0].log_mass)
        return len(self._found) > known

    def _current_mode(self) -> tuple[Mode, Fit]:
        heaviest, first = self._found[0][0], self._first[0]
        margin = NEGLIGIBLE_LOG_MASS + len(first.centre) / 4
        return self._found[0] if heaviest.log_mass > first.log_mass + margin else self._first

    def fit_from(self, top: np.ndarray) -> Fit:
        """Run the initial and slow windows from a peak."""
        state, steps, size = self.chain.state, self.steps, len(self._block.columns)
        chain = self.chain._replace(state=state._replace(position=state.position.new_tensor(top)))
        chain = start_exploring(self.runner, chain, self.density, self._sweeps, self._block)
        length = max(steps // 20, min(steps, 24 + 3 * min(size, 40)), 12)
        stages = InitialWindows(RESTART_DRAWS_PER_STEP * steps), SlowWindows((length, 2 * length))
        self.chain = run_stages(self.runner, chain, *stages)
        return estimate_of(self.chain)._replace(columns=self.current_mode.columns)

    def _mode_of(self, fit: Fit) -> Mode:
        draws = fit.positions
        if self._sweeps:
            self.chain, trace = run_window(self.runner, self.chain, _LABEL_DRAWS)
            draws = trace.states.position
        return Mode(fit.centre(), fit.metric, fit.log_mass(), draws)

    def _is_known(self, position: np.ndarray, level: float, peaks: list[np.ndarray]) -> bool:
        """A narrow mode may lie within a wide one, off its centre or far above its density."""
        # Under heavy tails a peak is far above its own draws, and would be fitted again and again.
        if any(level < top + 1 and is_same_peak(position, x, m) for x, top, m in self._settled):
            return True
        for mode, fit in self._found:
            is_tried = any(np.square(mode.metric.whiten(x - position)).sum() < 0.25 for x in peaks)
            is_near = is_tried or is_same_peak(position, mode.centre, mode.metric)
            if is_near and level < fit.log_densities.mean() + 2 + len(position) ** 0.5:
                return True
        return False
