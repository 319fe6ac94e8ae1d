"""Looks for a posterior's modes: it climbs from many starts, and fits each new peak."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ..chains.chain import Chain, Trace
from ..geometry import Fit, as_torch
from ..transitions import Density, scalar
from ..transitions.modes import Mode
from .climb import climb_each
from .differences import Differenced
from .explore import NEGLIGIBLE_LOG_MASS, Explorer

_MOST_MODES = 32
_CLIMBS_PER_CALL = 8
_ALONG_A_LINE = np.outer([1, -1], 2 ** np.arange(-2, 7, 0.5)).ravel()


class ModeSearch:
    """It borrows the chain, whose transition and state it leaves changed."""

    def __init__(
        self, chain: Chain, run: Callable[[int], Trace], density: Density, steps: int, first: Fit
    ) -> None:
        self.chain, self.run, self.density, self.steps = chain, run, density, steps
        self._first = first
        self._found = [(_mode_of(first), first)]  # the heaviest first
        self._peaks: list[np.ndarray] = []  # those that were fitted, in vain or not

    @property
    def home(self) -> Fit:
        """The first fit, which is the most thorough, unless its mode has proved negligible."""
        heaviest, fit = self._found[0]
        margin = NEGLIGIBLE_LOG_MASS + len(heaviest.centre) / 4
        return fit if heaviest.log_mass > _mode_of(self._first).log_mass + margin else self._first

    @property
    def modes(self) -> list[Mode]:
        first = self._found[0][0]
        least = first.log_mass - 3 * NEGLIGIBLE_LOG_MASS - len(first.centre) / 4
        return [mode for mode, _ in self._found[:_MOST_MODES] if not mode.log_mass < least]

    def look_widely(self, dispersed: np.ndarray) -> None:
        """Every other start is uniform near the origin. Those are spread up to 64 times as far."""
        factors = np.ones(len(dispersed))
        factors[::2] = 2.0 ** (np.arange(len(factors[::2])) % 13 / 2)
        self.look_from(dispersed * factors[:, None])
        # Random starts miss a narrow basin in many dimensions, so try where symmetry puts one:
        # opposite a known mode, where all coordinates are equal, and on the axes.
        size, most = dispersed.shape[1], len(dispersed) // len(_ALONG_A_LINE)
        centres = [mode.centre for mode in self.modes]
        lines = [np.ones(size), *centres[: most // 2], *np.eye(min(size, most), size)][:most]
        along = [factor * line for line in lines for factor in _ALONG_A_LINE]
        self.look_from(np.stack([-centre for centre in centres] + along))

    def look_from(self, starts: np.ndarray) -> bool:
        """Returns whether a new mode was found."""
        known, size = len(self._found), starts.shape[1]
        tops, heights = self._climb(starts)
        # A peak that is far lower may yet hold more mass, if it is wider.
        lowest = self.home.log_densities.mean() - 25 - 7 * size
        for index in np.argsort(-heights):
            if len(self._peaks) >= min(2 * _MOST_MODES, 2 + self.steps // 15):
                break
            top, level = tops[index], heights[index] - size / 2  # of a Gaussian's draws
            if level > lowest and not self._is_known(top, level, self._peaks):
                self._peaks.append(top)
                fit = self._fit_from(top)
                if not self._is_known(fit.centre(), fit.log_densities.mean(), []):
                    self._found.append((_mode_of(fit), fit))
        self._found.sort(key=lambda found: -found[0].log_mass)
        return len(self._found) > known

    def _climb(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        like, density = self.chain.state.position, self.density
        metric = as_torch(self.home.metric, like.device)
        if not len(density(like).gradient):
            density = Differenced(density, metric, scalar(0.1))
        evaluations = scalar(min(10 + self.steps // 10, 200))
        calls = -(-len(starts) // _CLIMBS_PER_CALL)
        results = [
            self.chain.call(climb_each, density, metric, like.new_tensor(block), evaluations)
            for block in np.resize(starts, (calls, _CLIMBS_PER_CALL, len(like)))
        ]
        tops, heights = (torch.cat(part).numpy(force=True) for part in zip(*results, strict=True))
        return tops, heights

    def _fit_from(self, top: np.ndarray) -> Fit:
        chain, steps = self.chain, self.steps
        chain.state = chain.state._replace(position=chain.state.position.new_tensor(top))
        explorer = Explorer(chain, self.run, self.density)
        fit = explorer.scout(chain.state, budget=2 * steps)
        count = max(steps // 20, min(steps, 24 + min(explorer.size, 150) // 2), 12)
        return explorer.refine(fit, [count, 2 * count])

    def _is_known(self, position: np.ndarray, level: float, peaks: list[np.ndarray]) -> bool:
        """A narrow mode may lie within a wide one, off its centre or far above its density."""
        size = len(position)
        for mode, fit in self._found:
            distances = np.square(mode.metric.whiten(np.stack([mode.centre, *peaks]) - position))
            near = distances.sum(1) < [1 + size / 4] + [0.25] * len(peaks)
            if near.any() and level < fit.log_densities.mean() + 2 + size**0.5:
                return True
        return False


def _mode_of(fit: Fit) -> Mode:
    return Mode(fit.centre(), fit.metric, fit.log_densities.mean() + fit.metric.log_volume())
