"""``find_modes``, which finds a density's peaks and then fits and weighs the highest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ...chains.runner import Runner
from ...chains.state import ChainState
from ...geometry import Fit
from ...transitions.modes import Mode
from ..adaptation import run_stages, run_window
from ..constants import (
    FAR,
    LOG_WIDENING,
    MOST_FITS_IN_VAIN,
    MOST_MODES,
    NEGLIGIBLE_LOG_MASS,
    RESTART_DRAWS_PER_STEP,
    STARTS,
)
from ..windows import InitialWindows, SlowWindows, estimate_of
from .mass import log_mass_ratio
from .peaks import Optimiser, Peaks
from .rounds import with_more_rounds

_LABEL_DRAWS, _DRAWS_TRACED = 64, (400, 32)  # the latter natively, and through torch
_log_mass = attrgetter("log_mass")


class Basin(NamedTuple):
    """A mode, as a chain that has been fitted in it and the peak that its best draw leads to."""

    chain: ChainState
    peak: Peaks  #: one row
    log_mass: float = 0.0  #: up to a constant that all modes share

    @property
    def fit(self) -> Fit:
        return estimate_of(self.chain)

    @property
    def level(self) -> float:
        """The log density of a typical draw."""
        return float(np.median(self.fit.log_densities))

    @property
    def is_neck(self) -> bool:
        """Whether the peak lies far outside the draws, as at the bottom of a funnel."""
        offsets = (
            self.peak.positions[0, self.chain.warmup.explorer.block.columns] - self.fit.centre()
        )
        return bool((np.abs(offsets) > FAR * self.fit.metric.scale).any())

    def holds(self, optimiser: Optimiser, peaks: Peaks, log_densities: np.ndarray) -> np.ndarray:
        """Whether draws belong to the mode: they lead to its peak, and are as high as its own.

        Only the second tells a spike from a slab around it.
        """
        own, margin = self.fit.log_densities, 2 + math.sqrt(self.fit.positions.shape[1])
        is_level = (own.min() - margin < log_densities) & (log_densities < own.max() + margin)
        return is_level & optimiser.is_on(peaks, self.peak)

    def as_mode(self, runner: Runner) -> Mode:
        """The mode for a jump to reach. Its draws have any discrete coordinates too."""
        draws = self.fit.positions
        if runner.compiled.target.discrete:
            draws = run_window(runner, self.chain, _LABEL_DRAWS)[1].states.position
        return Mode(self.fit.centre(), self.fit.metric, self.log_mass, draws)


@np.errstate(all="ignore")
def find_modes(
    runner: Runner,
    chain: ChainState,
    starts: np.ndarray,
    is_thorough: bool,
    known: Sequence[Basin] = (),
) -> list[Basin]:
    """The modes of some mass, the heaviest first. The chain's own leads, or is last if negligible.

    Args:
        chain: One that is exploring, and has a fit.
        starts: A thorough search optimises from all of these. A quick one takes the first few, and
            goes on with others that are spread like them while it finds new peaks.
        is_thorough: Whether to fit many modes well enough to jump between them, or a few roughly.
        known: What an earlier search from this chain found.
    """
    optimiser, best = Optimiser.of(runner, chain), _best_draw(chain)
    size, first = chain.warmup.explorer.size, starts[: STARTS // (2 - optimiser.has_gradient)]
    if is_thorough:
        first = np.vstack([-best, *chain.warmup.other_modes, starts])
    peaks, in_vain = optimiser.maximise(np.vstack([best, first])), 0
    modes = list(known) or [Basin(chain, peaks.rows([0]))]
    if not is_thorough:
        peaks = with_more_rounds(optimiser, peaks, starts, chain.warmup.steps)
    for mode in modes:
        peaks = peaks.rows(~optimiser.is_on(peaks, mode.peak))
    # A Gaussian's peak is d/2 above its draws. A much higher one may be a spike within the mode.
    lead = modes[0].peak.log_densities[0] - modes[0].level
    if not known and lead > 0.75 * size + NEGLIGIBLE_LOG_MASS:
        peaks = peaks.plus(modes[0].peak)

    while len(modes) < MOST_MODES[is_thorough] and in_vain < MOST_FITS_IN_VAIN[is_thorough]:
        heaviest = max(modes, key=_log_mass)
        # A lower peak may hold more mass if it is wider, but most that still slope are no peaks.
        widening = LOG_WIDENING[is_thorough] * size * (peaks.is_stationary | is_thorough)
        peaks = peaks.rows(peaks.log_densities + widening > heaviest.level - NEGLIGIBLE_LOG_MASS)
        if not len(peaks.positions):
            break
        if is_thorough and modes[0].chain is chain:  # whose fit may span several modes
            modes = [heaviest := _basin_from(runner, chain, best, is_thorough)]
        top = peaks.rows([peaks.log_densities.argmax()])
        new = _basin_from(runner, chain, top.positions[0], is_thorough)
        peaks = peaks.rows(~optimiser.is_on(peaks, top) & ~optimiser.is_on(peaks, new.peak))
        if new.is_neck:  # in which every start stops at another depth
            peaks = peaks.rows(peaks.is_stationary)
        log_ratio = -math.inf
        if not any(mode.holds(optimiser, new.peak, np.array([new.level]))[0] for mode in modes):
            log_ratio = log_mass_ratio(optimiser, new.fit, heaviest.fit)
            modes.append(new._replace(log_mass=heaviest.log_mass + log_ratio))
        in_vain += not log_ratio > -NEGLIGIBLE_LOG_MASS

    own, *others = modes
    least = max(map(_log_mass, modes)) - NEGLIGIBLE_LOG_MASS
    others = [mode for mode in others if mode.log_mass > least - 2 * NEGLIGIBLE_LOG_MASS]
    others.sort(key=_log_mass, reverse=True)
    return [own, *others] if own.log_mass > least else [*others, own]


def fitted_from(
    runner: Runner, chain: ChainState, position: np.ndarray, is_thorough: bool
) -> ChainState:
    """A copy of an exploring chain, moved to a position of finite density and fitted there."""
    explorer, steps = chain.warmup.explorer, chain.warmup.steps
    chain = explorer.moved_to(chain, explorer.density(chain.state.position.new_tensor(position)))
    length = max(steps // 20, min(steps, 24 + 3 * min(explorer.size, 40)), 12)
    slow = [SlowWindows((length, 2 * length))] * is_thorough
    initial = InitialWindows(RESTART_DRAWS_PER_STEP * steps)
    return run_stages(runner, chain, initial, *slow)


@np.errstate(all="ignore")
def shares_in(runner: Runner, modes: Sequence[Basin], draws: np.ndarray) -> np.ndarray:
    """The share of some evenly spaced draws that belongs to each mode."""
    draws = draws[:: math.ceil(len(draws) / _DRAWS_TRACED[not runner.compiled.native])]
    optimiser = Optimiser.of(runner, modes[0].chain)
    peaks, log_densities = optimiser.maximise(draws), optimiser.log_densities(draws)
    return np.array([mode.holds(optimiser, peaks, log_densities).mean() for mode in modes])


def _basin_from(
    runner: Runner, chain: ChainState, position: np.ndarray, is_thorough: bool
) -> Basin:
    chain = fitted_from(runner, chain, position, is_thorough)
    return Basin(chain, Optimiser.of(runner, chain).maximise(_best_draw(chain)[None]))


def _best_draw(chain: ChainState) -> np.ndarray:
    """The highest of the fit's draws, or the chain's position if those lack some coordinates."""
    if chain.warmup.explorer.columns is not None:
        return chain.state.position.numpy(force=True)
    return estimate_of(chain).positions[estimate_of(chain).log_densities.argmax()]
