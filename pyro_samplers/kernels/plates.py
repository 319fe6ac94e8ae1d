"""The stage of warm-up that adds a sweep of the plates to a kernel whose own moves prove slow."""

from __future__ import annotations

from functools import partial

from ..chains.runner import Runner
from ..chains.state import ChainState
from ..proposals.plates import plate_sweep
from ..target import ModelTarget
from ..transitions import Block, scalar
from ..transitions.plates import Supplemented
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


def with_plate_sweep(schedule: Schedule, config: WarmupConfig) -> Schedule:
    """Begin the final windows with a short trial, so that a slow chain gets the sweep early."""
    block, stages = config.unswept, list[Stage]()
    size = sum(stop - start for start, stop in block.spans)
    if size < _LEAST_SIZE or not isinstance(config.compiled.target, ModelTarget):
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
    """The slower the trial, the more work the sweep gets.

    Squared jumps would be no guide: the kernel's own moves jump far while they are stuck in a tail.
    """
    time, cost = chain.warmup.autocorrelation_time, chain.warmup.transition_cost
    work, again = min(time * cost / _SWEPT_COST - 1, _MOST_WORK), (windows, *chain.warmup.schedule)
    if work > 0 and is_wasteful(chain, weight=1.0):
        sweep = plate_sweep(runner.compiled, block, estimate_of(chain), chain.state.position)
        if sweep is not None:
            transition = Supplemented(chain.transition, sweep, scalar(work * cost))
            return chain._replace(transition=transition).noting(schedule=again)
    is_measured = time <= constants.MEASURABLE_TIME * chain.thinning
    is_done = is_measured or windows.most_thinning <= _TRIAL_THINNING
    return chain if is_done else chain.noting(schedule=again)
