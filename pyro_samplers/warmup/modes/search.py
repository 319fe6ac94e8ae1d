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
from .. import constants
from ..adaptation import run_stages, run_window
from ..constants import NEGLIGIBLE_LOG_MASS
from ..windows import InitialWindows, SlowWindows, estimate_of
from .mass import log_mass_ratio
from .peaks import Optimiser, Peaks
from .rounds import with_more_rounds

_RETRIES, _LABEL_DRAWS, _MOST_HELD = 3, 64, 32
_DRAWS_TRACED = 400, 32  # natively, and through torch
_log_mass = attrgetter("log_mass")


class Basin(NamedTuple):
    """A mode, as a chain that has been fitted in it and the peak that its best draw leads to."""

    chain: ChainState
    peak: Peaks  #: one row
    log_mass: float = 0.0  #: up to a constant that all modes share
    held: np.ndarray | float = math.nan  #: as for the ``Optimiser`` that found the peak

    @property
    def fit(self) -> Fit:
        return estimate_of(self.chain)

    @property
    def height(self) -> float:
        return self.peak.log_densities[0]

    @property
    def level(self) -> float:
        """The log density of a typical draw."""
        return float(np.median(self.fit.log_densities))

    @property
    def is_neck(self) -> bool:
        """Whether the peak lies far outside the draws, as at the bottom of a funnel."""
        return bool(self._distances().max() > constants.FAR)

    def scales_of_neck(self, optimiser: Optimiser) -> np.ndarray:
        """The draws' centre in each far coordinate to which the peak owes its height, else NaN."""
        (peak,), distances = self.peak.positions, self._distances()
        far = np.argsort(-distances)[: min(np.sum(distances > constants.FAR), _MOST_HELD)]
        columns, centre = optimiser.block.columns[far], self.fit.centre()[far]
        brought_back = np.where(np.arange(len(peak)) == columns[:, None], centre[:, None], peak)
        is_held = optimiser.log_densities(brought_back) < 0.9 * self.height + 0.1 * self.level
        held = np.full(len(peak), math.nan)
        held[columns[is_held]] = centre[is_held]
        return held

    def _distances(self) -> np.ndarray:
        peak = self.peak.positions[0, self.chain.warmup.explorer.block.columns]
        return np.abs(peak - self.fit.centre()) / self.fit.metric.scale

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
    budget: float = math.inf,
) -> list[Basin]:
    """The modes of some mass, the heaviest first. The chain's own leads, or is last if negligible.

    Args:
        chain: One that is exploring, and has a fit.
        starts: A thorough search optimises from all of these. A quick one takes the first few, and
            goes on with others that are spread like them while it finds new peaks.
        is_thorough: Whether to fit many modes well enough to jump between them, or a few roughly.
        known: What an earlier search from this chain found.
        budget: The evaluations after which no further peak is fitted. One fit may take a quarter.
    """
    optimiser = Optimiser.of(runner, chain)
    leader, *others = modes = _search(optimiser, chain, starts, is_thorough, known, budget)
    if not leader.is_neck:
        return modes
    # Every start runs down the funnel, whose depth hides other modes. So its scale is held still.
    optimiser = Optimiser.of(runner, leader.chain)._replace(held=leader.scales_of_neck(optimiser))
    leader = _basin_of(optimiser, leader.chain)._replace(log_mass=leader.log_mass)
    known = [leader, *[mode for mode in others if not mode.is_neck]]
    return _search(optimiser, leader.chain, starts, is_thorough, known, budget)


def _search(
    optimiser: Optimiser,
    chain: ChainState,
    starts: np.ndarray,
    is_thorough: bool,
    known: Sequence[Basin],
    budget: float,
) -> list[Basin]:
    most_modes, most_in_vain, log_widening = constants.THOROUGH if is_thorough else constants.QUICK
    size, in_vain = chain.warmup.explorer.size, 0

    def basin_from(position: np.ndarray) -> Basin:
        fitted = fitted_from(optimiser.runner, chain, position, is_thorough, budget / 4)
        return _basin_of(optimiser, fitted)

    peaks = _peaks_from(optimiser, chain, starts, is_thorough)
    own = Basin(chain, peaks.rows([0]))
    modes = list(known) or [own]
    for mode in modes:
        peaks = peaks.rows(~optimiser.is_on(peaks, mode.peak))
    # A Gaussian's peak is d/2 above its draws. A much higher one may be a spike within the mode.
    if not known and own.height > own.level + 0.75 * size + NEGLIGIBLE_LOG_MASS:
        peaks = peaks.plus(own.peak)

    while len(modes) < most_modes and in_vain < most_in_vain and budget > 0:
        heaviest = max(modes, key=_log_mass)
        # A lower peak may hold more mass if it is wider, but most that still slope are no peaks.
        widening = log_widening * size * (peaks.is_stationary | is_thorough)
        peaks = peaks.rows(peaks.log_densities + widening > heaviest.level - NEGLIGIBLE_LOG_MASS)
        if not len(peaks.positions):
            break
        if is_thorough and modes[0] is own:  # whose fit may span several modes
            modes = [heaviest := basin_from(_best_draw(chain))]
            peaks = peaks.plus(own.peak.rows(~optimiser.is_on(own.peak, heaviest.peak)))
        top = peaks.rows([peaks.log_densities.argmax()])
        new = basin_from(top.positions[0])
        budget -= new.chain.warmup.evaluations - chain.warmup.evaluations
        peaks = peaks.rows(~optimiser.is_on(peaks, new.peak))
        # A chain may leave a peak by chance, so one that led to none higher gets a few more tries.
        if new.height > top.log_densities[0] + constants.VALLEY_DEPTH or in_vain >= _RETRIES:
            peaks = peaks.rows(~optimiser.is_on(peaks, top))
        if new.is_neck:  # in which every start stops at another depth
            peaks = peaks.rows(peaks.is_stationary)
        log_ratio = -math.inf
        if not any(mode.holds(optimiser, new.peak, np.array([new.level]))[0] for mode in modes):
            log_ratio = log_mass_ratio(optimiser, new.fit, heaviest.fit)
            modes.append(new._replace(log_mass=heaviest.log_mass + log_ratio))
        in_vain += not log_ratio > -NEGLIGIBLE_LOG_MASS

    current, *others = modes
    least = max(map(_log_mass, modes)) - NEGLIGIBLE_LOG_MASS
    others = [mode for mode in others if mode.log_mass > least - 2 * NEGLIGIBLE_LOG_MASS]
    others.sort(key=_log_mass, reverse=True)
    return [current, *others] if current.log_mass > least else [*others, current]


def fitted_from(
    runner: Runner,
    chain: ChainState,
    position: np.ndarray,
    is_thorough: bool,
    budget: float = math.inf,
) -> ChainState:
    """A copy of an exploring chain, moved to a position of finite density and fitted there."""
    explorer, steps = chain.warmup.explorer, chain.warmup.steps
    chain = explorer.moved_to(chain, explorer.density(chain.state.position.new_tensor(position)))
    length = max(steps // 20, min(steps, 24 + 3 * min(explorer.size, 40)), 12)
    most = chain.warmup.evaluations + budget
    slow = [SlowWindows((length, 2 * length), most_evaluations=most)] * is_thorough
    initial = InitialWindows(constants.RESTART_DRAWS_PER_STEP * steps)
    return run_stages(runner, chain, initial, *slow)


@np.errstate(all="ignore")
def shares_in(runner: Runner, modes: Sequence[Basin], draws: np.ndarray) -> np.ndarray:
    """The share of some evenly spaced draws that belongs to each mode."""
    draws = draws[:: math.ceil(len(draws) / _DRAWS_TRACED[not runner.compiled.native])]
    optimiser = Optimiser.of(runner, modes[0].chain)
    optimisers = {id(mode.held): optimiser._replace(held=mode.held) for mode in modes}
    peaks = {key: each.maximise(draws) for key, each in optimisers.items()}
    log_densities = optimiser.log_densities(draws)
    return np.array([x.holds(optimiser, peaks[id(x.held)], log_densities).mean() for x in modes])


def _peaks_from(
    optimiser: Optimiser, chain: ChainState, starts: np.ndarray, is_thorough: bool
) -> Peaks:
    """The first is the one that the chain's best draw leads to."""
    best = _best_draw(chain)
    if is_thorough:
        return optimiser.maximise(np.vstack([best, -best, *chain.warmup.other_modes, starts]))
    first = starts[: constants.STARTS if optimiser.has_gradient else constants.STARTS // 2]
    peaks = optimiser.maximise(np.vstack([best, first]))
    return with_more_rounds(optimiser, peaks, starts, chain.warmup.steps)


def _basin_of(optimiser: Optimiser, chain: ChainState) -> Basin:
    optimiser = optimiser._replace(metric=estimate_of(chain).metric)
    return Basin(chain, optimiser.maximise(_best_draw(chain)[None]), held=optimiser.held)


def _best_draw(chain: ChainState) -> np.ndarray:
    """The highest of the fit's draws, or the chain's position if those lack some coordinates."""
    if chain.warmup.explorer.columns is not None:
        return chain.state.position.numpy(force=True)
    return estimate_of(chain).positions[estimate_of(chain).log_densities.argmax()]
