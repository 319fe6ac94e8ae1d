"""A sweep that moves a plate's independent elements at once, and the stage that adds it.

Warm-up adds it only to a kernel whose own moves prove slow.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from ..chains.compiled_model import CompiledModel
from ..chains.runner import Runner
from ..chains.state import ChainState
from ..geometry import Fit
from ..proposals.discrete import grouped_sweep
from ..proposals.independence import Probe, find_groups
from ..target import ModelTarget
from ..transitions import Block, Metropolis, StepSize, scalar
from ..transitions.compose import Repeated
from ..transitions.moves import SubspaceMove
from ..transitions.reparameterised import Interweaving
from ..transitions.sweep import PlateSweep
from ..transitions.windows import Continuous
from ..warmup import constants
from ..warmup.adaptation import Stage
from ..warmup.cost import is_wasteful
from ..warmup.schedule import Schedule, WarmupConfig
from ..warmup.thinning import FinalWindows
from ..warmup.windows import estimate_of

_LEAST_SIZE = 16  # fewer coordinates are as quickly moved together
_TRIAL_THINNING = 16
_SWEPT_COST = 50  # evaluations for an effective draw, which a sweep seldom betters
_MOST_WORK = 2.5  # of the sweep, over that of the kernel's own moves
_DIRECTIONS = 8
_SPACING = 2.0  # of a window's candidates to begin with, in conditional standard deviations


def with_plate_sweep(schedule: Schedule, config: WarmupConfig) -> Schedule:
    """Begin the final windows with a short trial, so that a slow chain gets the sweep early."""
    block, stages = config.unswept, list[Stage]()
    if block.size < _LEAST_SIZE or not isinstance(config.compiled.target, ModelTarget):
        return schedule
    for stage in schedule:
        if isinstance(stage, FinalWindows):
            trial = stage._replace(most_thinning=min(stage.most_thinning, _TRIAL_THINNING))
            stages += trial, partial(_add_if_slow, block=block, windows=stage)
        else:
            stages.append(stage)
    return tuple(stages)


def _add_if_slow(
    runner: Runner, chain: ChainState, block: Block, windows: FinalWindows
) -> ChainState:
    """Add the sweep after a slow trial. The slower that was, the more work the sweep gets.

    Squared jumps would be no guide: the kernel's own moves jump far while they are stuck in a tail.
    """
    time, cost = chain.warmup.autocorrelation_time, chain.warmup.transition_cost
    work, again = min(time * cost / _SWEPT_COST - 1, _MOST_WORK), (windows, *chain.warmup.schedule)
    if work > 0 and is_wasteful(chain, weight=1.0):
        sweep = plate_sweep(runner.compiled, block, estimate_of(chain), chain.state.position)
        if sweep is not None:
            sweep = sweep._replace(budget=scalar(work * cost))
            transition = Interweaving(chain.transition, sweep, learns=False)
            return chain._replace(transition=transition).noting(schedule=again)
    is_measured = time <= constants.MEASURABLE_TIME * chain.thinning
    is_done = is_measured or windows.most_thinning <= _TRIAL_THINNING
    return chain if is_done else chain.noting(schedule=again)


def plate_sweep(
    compiled: CompiledModel, block: Block, fit: Fit, position: Tensor
) -> PlateSweep | None:
    """Build a sweep of the block that ``fit`` covers, if most of it is in independent groups."""
    # The variance of the gradient is the mean curvature, which is about a conditional's precision.
    scale = 1 / np.maximum(fit.gradients.std(0), 1 / fit.metric.scale)
    spans, columns = compiled.target.unconstrained.spans.values(), block.columns
    sites = [np.arange(*np.searchsorted(columns, [span.start, span.stop])) for span in spans]
    largest_first = sorted(filter(len, sites), key=len, reverse=True)
    groups = find_groups(_probe(compiled, block, fit, scale, position), largest_first)
    if (groups[0] < 0).mean() > 0.5:
        return None
    start = position.new_tensor(_SPACING * scale)
    window = Continuous.learning(start, start, unit_share=0.0)
    sweep = grouped_sweep(compiled, block, window, *groups)
    directions = position.new_tensor(_slow_directions(fit, scale))
    epsilon = StepSize.seeking(2.38 / math.sqrt(len(directions)), 0.25)
    walk = Metropolis(compiled.density, SubspaceMove(block, directions, epsilon))
    return PlateSweep(sweep, Repeated(walk, sweep.cost))


def _probe(
    compiled: CompiledModel, block: Block, fit: Fit, scale: np.ndarray, position: Tensor
) -> Probe:
    """Try values near warm-up's draws, since far from those a term may be flat or infinite."""
    random, size = np.random.default_rng(0), len(scale)

    def context() -> Callable[[np.ndarray], np.ndarray]:
        draw, step = random.choice(fit.positions), scale * random.normal(size=size)
        return lambda values: compiled.terms(
            block.put(position, position.new_tensor(draw + values * step))
        ).numpy(force=True)

    return Probe(context, np.zeros(size), np.full(size, 2), random)


def _slow_directions(fit: Fit, scale: np.ndarray) -> np.ndarray:
    """The draws' principal axes in units of the conditional ``scale``, which a sweep is slow along.

    Each is a row, one standard deviation long.
    """
    draws = (fit.positions - fit.positions.mean(0)) / scale
    _, lengths, axes = np.linalg.svd(draws, full_matrices=False)
    return (lengths[:, None] * axes * scale)[:_DIRECTIONS] / math.sqrt(len(draws))
