"""The adaptations of the mass matrix: initial windows reach the bulk, and slow ones measure it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..chains.history import Trace
from ..chains.state import ChainState
from ..geometry import Dense, Fit, Metric, fit_metric, unit_metric
from ..transitions import scalar
from ..transitions.ghmc import MAX_STEPS
from . import constants
from .cost import is_over_budget, is_wasteful, window_thinning
from .explorer import Explorer
from .mixing import slowest_site_time


class InitialWindows(NamedTuple):
    """Short windows, until the log density is level and the mass matrix stays put."""

    budget: int  #: of draws, over all the windows
    window: int = 0
    length: int = 0
    fit: Fit | None = None
    metric: Metric | None = None  #: that the chain moves under
    step_size: float = 0.0  #: that the window began with

    def init(self, chain: ChainState) -> tuple[InitialWindows, ChainState]:
        # Right for a Gaussian whose mode is about 1 away.
        gradient = chain.state.gradient.numpy(force=True)
        metric = unit_metric(np.maximum(np.abs(gradient), 1.0) ** -0.5)
        length = 24 + 3 * len(gradient) // 2 if isinstance(metric, Dense) else 32
        return self._replace(length=length)._next_window(chain, metric)

    def update(self, chain: ChainState, trace: Trace) -> tuple[InitialWindows, ChainState]:
        assert self.metric is not None
        fit = window_fit(chain, trace.states, self.metric, has_mixed=False)._replace(
            step=self.step_size
        )
        growth = np.log(fit.metric.scale / self.metric.scale)
        least, most = constants.STEADY_LOG_GROWTH
        is_level = _is_level(fit, len(chain.state.position)) or _recurs(fit, self.fit)
        chain = chain if is_level else _after_newton_step(chain, fit)
        done = self._replace(budget=self.budget - self.length, window=0, fit=fit)
        if done.budget < self.length or (is_level and least < growth.min() <= growth.max() < most):
            return done, chain
        return done._next_window(chain, fit.metric)

    def final(self, chain: ChainState) -> ChainState:
        return chain.noting(fit=self.fit)

    def _next_window(self, chain: ChainState, metric: Metric) -> tuple[InitialWindows, ChainState]:
        explorer: Explorer = chain.warmup.explorer
        mover = explorer.new_mover(chain, metric)
        window, chain = _thinned(explorer.with_mover(chain, mover), self.length, 1)
        step_size = mover.epsilon.value.item()
        return self._replace(window=window, metric=metric, step_size=step_size), chain


class SlowWindows(NamedTuple):
    """Windows of the given lengths with long trajectories, and more while the fit changes."""

    lengths: tuple[int, ...] = ()  #: by default, two that follow the steps and the dimension
    #: If given, the windows end once ``is_wasteful`` holds with this weight.
    weight: float = 0.0
    most_evaluations: float = math.inf  #: of the whole warm-up, after which no window begins
    window: int = 0
    made: int = 0
    thinning: int = 1
    takes_single_steps: bool = False

    def init(self, chain: ChainState) -> tuple[SlowWindows, ChainState]:
        explorer, steps = chain.warmup.explorer, chain.warmup.steps
        # A gradient by differences costs an evaluation for each dimension.
        share = steps // (10 if explorer.has_gradient else 20)
        first = max(share, min(steps, 24 + min(explorer.size, 150) // 2), 12)
        chain = _with_max_steps(chain, MAX_STEPS) if explorer.has_gradient else chain
        return self._replace(lengths=self.lengths or (first, 3 * first))._next_window(chain)

    def update(self, chain: ChainState, trace: Trace) -> tuple[SlowWindows, ChainState]:
        old, has_gradient = estimate_of(chain), chain.warmup.explorer.has_gradient
        fit = window_fit(chain, trace.states, old.metric, has_mixed=True)
        if self.takes_single_steps:
            chain = _with_max_steps(chain, MAX_STEPS)
        elif has_gradient and _share_moved(fit) < constants.LEAST_SHARE_MOVED:
            # Long trajectories may all end beyond a wall, and a fit to a few points is flat.
            chain = _with_max_steps(chain, 1)
            window, chain = _thinned(chain, self._length, constants.MOST_SLOW_THINNING)
            return self._replace(window=window, takes_single_steps=True), chain
        done = self._replace(window=0, made=self.made + 1, takes_single_steps=False)
        time = self.thinning * mixing_time(chain, fit)
        chain = chain.noting(fit=fit, autocorrelation_time=time)
        extra = done.made - len(self.lengths)
        growth = (fit.metric.scale / old.metric.scale).max()
        is_steady = growth < constants.STEADY_GROWTH and not _drifts(fit, len(chain.state.position))
        if (
            extra >= constants.EXTRA_SLOW_WINDOWS
            or is_wasteful(chain, self.weight)
            or is_over_budget(chain, has_gradient)
            or chain.warmup.evaluations > self.most_evaluations
            or (is_steady and (extra >= 0 or fit.noise() < constants.NEGLIGIBLE_NOISE))
        ):
            return done, chain
        thinning = min(math.ceil(time / 3), constants.MOST_SLOW_WALK_THINNING)
        if has_gradient:
            thinning = window_thinning(chain, time / 3, constants.MOST_SLOW_THINNING)
        return done._replace(thinning=thinning)._next_window(chain)

    def final(self, chain: ChainState) -> ChainState:
        return chain.noting(fit=estimate_of(chain)._replace(columns=chain.warmup.explorer.columns))

    @property
    def _length(self) -> int:
        return self.lengths[min(self.made, len(self.lengths) - 1)]

    def _next_window(self, chain: ChainState) -> tuple[SlowWindows, ChainState]:
        explorer: Explorer = chain.warmup.explorer
        chain = explorer.with_mover(chain, explorer.mover(chain).fitted(estimate_of(chain)))
        window, chain = _thinned(chain, self._length, self.thinning)
        return self._replace(window=window), chain


def estimate_of(chain: ChainState) -> Fit:
    """The latest estimate of the mass matrix, once the initial windows have made one."""
    assert chain.warmup.fit is not None
    return chain.warmup.fit


def mixing_time(chain: ChainState, fit: Fit) -> float:
    """The worst autocorrelation time of a window's draws, in draws."""
    sites = chain.history.sites[chain.warmup.explorer.block.columns]
    return slowest_site_time(fit.positions, sites)


def _thinned(chain: ChainState, length: int, thinning: int) -> tuple[int, ChainState]:
    """The draws to keep of a window, and the chain thinned to make just those."""
    fitting = max(24, constants.MOST_CELLS_PER_FIT // chain.warmup.explorer.size)
    kept = min(length, constants.MOST_DRAWS_PER_FIT, fitting)
    return kept, chain._replace(thinning=thinning * length // kept)


def _with_max_steps(chain: ChainState, steps: int) -> ChainState:
    explorer: Explorer = chain.warmup.explorer
    return explorer.with_mover(chain, explorer.mover(chain)._replace(max_steps=scalar(steps)))


def window_fit(chain: ChainState, states: Any, metric: Metric, has_mixed: bool) -> Fit:
    """A new mass matrix, from a window's later draws and their gradients."""
    explorer = chain.warmup.explorer
    late = slice(len(states.position) // (10 if has_mixed else 3), None)
    x, g, log_densities = states.position[late], states.gradient[late], states.log_density[late]
    if explorer.is_discrete is not None:
        if not has_mixed:  # modes are compared by these, and a mixture would seem best left empty
            log_densities = log_densities + _entropy(x[:, explorer.is_discrete])
        x = x[:, explorer.columns]
    step = explorer.mover(chain).epsilon.value.item()
    try:
        fitted = fit_metric(x, g, metric, min(step, 1.0), has_mixed)
    except np.linalg.LinAlgError:
        fitted = metric
    usable = 1e-100 < fitted.scale.min() and fitted.scale.max() < 1e100
    return Fit(x, g, log_densities, fitted if usable else metric, step)


def _after_newton_step(chain: ChainState, fit: Fit) -> ChainState:
    """Jump to the fit's mode if that gains far more than a chain at rest could."""
    explorer: Explorer = chain.warmup.explorer
    mode = explorer.state_at(chain, chain.state.position.new_tensor(fit.mode()))
    is_better = mode.log_density > chain.state.log_density + 10 + 2 * explorer.size
    return explorer.moved_to(chain, mode) if is_better else chain


def _entropy(draws: np.ndarray) -> float:
    """The sum over the columns of the entropy of their values."""
    ordered = np.sort(draws.T)
    firsts = np.flatnonzero(np.diff(ordered, prepend=-math.inf))
    shares = np.diff(firsts, append=ordered.size) / len(draws)
    return -float(shares @ np.log(shares))


def _share_moved(fit: Fit) -> float:
    return np.diff(fit.positions[:, 0]).astype(bool).mean()


def _is_level(fit: Fit, size: int) -> bool:
    """At rest, a Gaussian's log density has variance d/2. Discrete coordinates count towards d."""
    return np.ptp(fit.log_densities) < 6 + 6 * math.sqrt(size / 2) and not _drifts(fit, size)


def _recurs(fit: Fit, previous: Fit | None) -> bool:
    """Whether the log density keeps coming back. In a funnel it ranges widely, even at rest."""
    x, (low, high) = fit.log_densities, np.quantile(fit.log_densities, [0.25, 0.75])
    crossings = np.count_nonzero(np.diff((x > high)[(x < low) | (x > high)]))
    is_as_before = previous is not None and low < np.median(previous.log_densities) < high
    return bool(is_as_before and crossings >= constants.LEAST_CROSSINGS)


def _drifts(fit: Fit, size: int) -> bool:
    third = max(len(fit.log_densities) // 3, 1)
    rise = fit.log_densities[-third:].mean() - fit.log_densities[:third].mean()
    return abs(rise) > 2 + 1.5 * math.sqrt(size / 2)
