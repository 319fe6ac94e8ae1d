"""The adaptation of the coordinates, for a posterior that no constant mass matrix suits."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..chains.evaluation import exploring
from ..chains.history import Trace
from ..chains.runner import Runner
from ..chains.state import ChainState
from ..geometry import Coordinates, LearnedTransform, LocationScale, learn_coordinates
from ..geometry.log_gaps import LogGaps
from ..geometry.scales import find_scales
from ..transitions import Density, GeneralisedHMC, Transition, scalar
from ..transitions.ghmc import MAX_STEPS
from ..transitions.learned import in_coordinates
from ..transitions.reparameterised import Interweaving
from ..transitions.state import parts_of
from . import constants
from .adaptation import Stage
from .cost import (
    affordable_rotation,
    draws_to_learn_from,
    effective_draw_work,
    is_over_budget,
    is_wasteful,
    window_thinning,
)
from .explorer import start_exploring, walks_of
from .windows import SlowWindows, estimate_of, mixing_time, window_fit

#: What NumPy and SciPy raise for a curvature that is not finite or is singular.
_USELESS_CURVATURE = ValueError, RuntimeError


def start_learning(runner: Runner, chain: ChainState, own: Transition, weight: float) -> ChainState:
    """Add windows in learned coordinates if the chain wastes work, or may be in a funnel.

    They borrow the walks of the kernel's ``own`` transition. ``is_wasteful`` takes the ``weight``.
    """
    plain = chain.warmup.explorer.mover(chain)
    walks = walks_of(own, plain.density)
    if not is_wasteful(chain, weight) and (walks or not _is_funnel(chain)):
        return chain
    # The slower a chain, the more of the hard parts a short window has missed.
    unseen = min(1 + chain.warmup.autocorrelation_time / 10, constants.UNSEEN_COST)
    mover = Interweaving(plain, walks) if walks else plain
    windows = CoordinateWindows(plain, unseen * effective_draw_work(chain), mover, _known(runner))
    return chain.noting(schedule=(windows, *chain.warmup.schedule))


def learn_again(
    runner: Runner, chain: ChainState, density: Density, own: Transition, tune: tuple[Stage, ...]
) -> ChainState:
    """Learn from the final windows and ``tune`` anew, if they met what the earlier ones missed.

    Slowness that only a long window shows does not count, as any short trial would seem to cure it.
    """
    draws, old, work = chain.warmup.draws, estimate_of(chain), effective_draw_work(chain)
    is_worse = chain.warmup.delivered_cost > constants.BROKEN_PROMISE * chain.warmup.promised_cost
    if (
        not draws
        or is_over_budget(chain)
        or not (is_worse and is_wasteful(chain, constants.UNSEEN_COST))
    ):
        return chain
    chain = start_exploring(runner, chain, density)
    plain = chain.warmup.explorer.new_mover(chain, old.metric)._replace(max_steps=scalar(MAX_STEPS))
    fit = window_fit(chain._replace(transition=plain), draws, old.metric, has_mixed=True)
    plain, walks = plain.fitted(fit), walks_of(own, density)
    mover = Interweaving(plain, walks) if walks else plain
    windows = CoordinateWindows(plain, work, mover, _known(runner))
    return chain.noting(fit=fit, schedule=(windows, *tune, *chain.warmup.schedule))


class CoordinateWindows(NamedTuple):
    """Windows in coordinates that are learned anew from the last, until the chain mixes quickly."""

    plain: GeneralisedHMC  #: that moves in the model's own coordinates
    plain_work: float  #: for an effective draw
    mover: Transition  #: to put into each window's coordinates
    known: tuple[LearnedTransform, ...]  #: from the supports
    window: int = 0
    made: int = 0
    current: Coordinates | None = None
    best: Coordinates | None = None
    best_work: float = math.inf
    most_dense: int = constants.CHEAP_ROTATION  #: the largest site that may be rotated whole

    def init(self, chain: ChainState) -> tuple[CoordinateWindows, ChainState]:
        return self._next_window(chain, has_mixed=False)

    def update(self, chain: ChainState, trace: Trace) -> tuple[CoordinateWindows, ChainState]:
        old, done = estimate_of(chain), self._replace(window=0, made=self.made + 1)
        fit = window_fit(self._plainly(chain), trace.states, old.metric, True)
        in_draws = mixing_time(chain, fit)
        chain = chain.noting(fit=fit, autocorrelation_time=chain.thinning * in_draws)
        if self.current is None or not np.ptp(fit.positions, axis=0).all():
            return done, chain.noting(fit=old)
        work, has_mixed = effective_draw_work(chain), in_draws < constants.MEASURABLE_TIME
        top = [i for x in parts_of(self.current, LocationScale) for i in x.columns.tolist()]
        growth = fit.positions[:, top].std(0) / old.positions[:, top].std(0)
        has_spread = growth.max(initial=0) > constants.STEADY_GROWTH
        # Later coordinates come of better draws, and a chain that saw less had it easier.
        if has_spread or work < constants.STEADY_GROWTH * self.best_work:
            step = next(parts_of(chain.transition, GeneralisedHMC)).epsilon.value.item()
            with suppress(*_USELESS_CURVATURE):
                best = self.current.refitted(fit._replace(step=step), has_mixed)
                done = done._replace(best=best, best_work=work)
        is_quick = chain.warmup.autocorrelation_time < constants.QUICK_TIME
        is_quick |= not is_wasteful(chain, constants.UNSEEN_COST, is_compiled=True)
        is_stalled = self.made > 1 and work > self.best_work / constants.STEADY_GROWTH
        is_over = (is_quick or is_stalled) and not has_spread
        if is_over or is_over_budget(chain) or done.made == constants.MOST_COORDINATE_WINDOWS:
            return done, chain
        done = done._replace(most_dense=max(self.most_dense, affordable_rotation(chain)))
        return done._next_window(chain, has_mixed)

    def final(self, chain: ChainState) -> ChainState:
        chain = self._plainly(chain).noting(coordinates=self.best)
        if self.best_work < self.plain_work:
            return chain
        contest = SlowWindows(), _Choice(self.best_work)
        return chain.noting(schedule=(*contest, *chain.warmup.schedule))

    def _plainly(self, chain: ChainState) -> ChainState:
        return chain.warmup.explorer.with_mover(chain, self.plain)

    def _next_window(
        self, chain: ChainState, has_mixed: bool
    ) -> tuple[CoordinateWindows, ChainState]:
        fit, position, states_at = estimate_of(chain), chain.state.position, _states_at(chain)
        random = _random(chain)
        try:
            found = learn_coordinates(
                states_at, fit, _sites(chain), has_mixed, random, self.most_dense, self.known
            )
            transition = in_coordinates(self.mover, found, fit, position)
        except _USELESS_CURVATURE:
            found, transition = None, self._plainly(chain).transition
        length = draws_to_learn_from(len(position), chain.warmup.steps // 6)
        time = chain.warmup.autocorrelation_time if self.made else 1
        thinning = window_thinning(chain, time / 5, constants.MOST_SLOW_THINNING)
        chain = chain._replace(transition=transition, thinning=thinning)
        return self._replace(window=length, current=found), chain


class _Choice(NamedTuple):
    """The stage that drops the learned coordinates if the model's own have just cost less."""

    work: float

    def __call__(self, runner: Runner, chain: ChainState) -> ChainState:
        return chain.noting(coordinates=None) if effective_draw_work(chain) < self.work else chain


def _is_funnel(chain: ChainState) -> bool:
    """However cheap it is, a funnel needs other coordinates, or the chain would miss its neck."""
    fit, states_at = estimate_of(chain), _states_at(chain)
    if fit.divergence().max() > constants.FUNNEL_DIVERGENCE:
        with suppress(*_USELESS_CURVATURE):
            found = find_scales(lambda x: states_at(x).gradient, fit, _sites(chain), _random(chain))
            return np.abs(found.slope).max(initial=0) > constants.FUNNEL_SLOPE
    return False


def _known(runner: Runner) -> tuple[LearnedTransform, ...]:
    return tuple(map(LogGaps, runner.compiled.target.positive_ordered_columns()))


def _states_at(chain: ChainState) -> Callable[[np.ndarray], Any]:
    return exploring()(chain.warmup.explorer.density.each)


def _sites(chain: ChainState) -> np.ndarray:
    """A number for each coordinate, which those of one site share."""
    names = chain.history.sites
    return np.cumsum(np.r_[False, names[1:] != names[:-1]])


def _random(chain: ChainState) -> np.random.Generator:
    return np.random.default_rng([*chain.random_state["sfc64"], chain.warmup.draws_made])
