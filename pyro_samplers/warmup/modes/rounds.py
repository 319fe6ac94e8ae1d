"""Further rounds of optimisation, for a density that proves to have many peaks."""

from __future__ import annotations

from itertools import cycle

import numpy as np

from ...compiler import Native, WholeFunction
from ...geometry import unit_metric
from .. import constants
from .peaks import Optimiser, Peaks

_UNCONVERGED_COST = 4  # of a start that uses all its evaluations, over a usual one
_LONGEST_HOP = 2.0  # in each coordinate; far away, an ODE's solver can be busy for hours


def with_more_rounds(
    optimiser: Optimiser, peaks: Peaks, dispersed: np.ndarray, steps: int
) -> Peaks:
    """Add to a first round's peaks, of which the first is the chain's, in rounds that double.

    They go on while they find other peaks at new heights and the budget lasts. Equal heights show
    a symmetry or a plateau, where more starts would find nothing better.
    """
    size, random = len(optimiser.block.columns), optimiser.runner.stream.generator
    found, own, seen = peaks, peaks.rows([0]), peaks.rows([0])
    unscaled = optimiser._replace(metric=unit_metric(np.ones(size)))
    count, idle = len(peaks.positions) - 1, 0
    left = max(_affordable_starts(optimiser, steps), constants.LEAST_ROUNDS * count)
    # A peak that few starts come back to deserves one more round, whatever they found.
    came_back = np.abs(peaks.log_densities - own.log_densities) < constants.VALLEY_DEPTH
    is_doubtful = own.is_stationary[0] and came_back.mean() < 0.4
    for is_scaled in cycle([False, True]):  # the chain's mass matrix may not suit elsewhere
        gaps = np.abs(peaks.log_densities[:, None] - seen.log_densities).min(1)
        new = peaks.rows(peaks.is_stationary & (constants.EQUAL_HEIGHT < gaps) & (gaps < np.inf))
        new = new.rows(np.unique(new.log_densities // constants.EQUAL_HEIGHT, True)[1])
        new = new.rows(~optimiser.is_on(new, own))
        if len(new.positions):  # under a narrow mode's mass matrix, any gentle slope looks level
            found = found.plus(further := unscaled.maximise(new.positions))
            is_peak = further.log_densities < new.log_densities + constants.VALLEY_DEPTH
            leads_higher = further.log_densities > own.log_densities + constants.VALLEY_DEPTH
            new = new.rows(is_peak | leads_higher)
        seen, idle = seen.plus(new), 0 if len(new.positions) else idle + count
        count = min(2 * count, left, max(constants.MOST_CELLS_OF_STARTS // size, count))
        if not count or idle >= constants.PATIENCE * (len(seen.positions) - 1 + is_doubtful / 2):
            break
        batches = _candidates(random, count, dispersed, seen, optimiser.metric.scale)
        starts = batches[optimiser.log_densities(batches).argmax(0), np.arange(count)]
        peaks = (optimiser if is_scaled else unscaled).maximise(starts)
        spent = np.where(peaks.is_stationary, 1, _UNCONVERGED_COST).sum()
        found, left = found.plus(peaks), max(left - spent, 0)
        if not is_scaled:  # in which a wide, gentle slope passes for a peak
            peaks = peaks.rows(
                peaks.log_densities > found.log_densities.max() - constants.VALLEY_DEPTH
            )
    return found


def _affordable_starts(optimiser: Optimiser, steps: int) -> int:
    """The starts that the budget of arithmetic pays for. Through torch, that is none."""
    if not isinstance(optimiser.density, Native) or isinstance(optimiser.density, WholeFunction):
        return 0
    size = len(optimiser.block.columns)
    evaluations = constants.EVALUATIONS // _UNCONVERGED_COST
    evaluations *= 1 if optimiser.has_gradient else size // 2 + 1
    work = optimiser.density.work + constants.WORK_PER_COORDINATE * (20 + size)
    return constants.SEARCH_WORK_PER_STEP * steps // (work * (evaluations + constants.CANDIDATES))


def _candidates(
    random: np.random.Generator, count: int, dispersed: np.ndarray, seen: Peaks, scale: np.ndarray
) -> np.ndarray:
    """Batches of positions, in which the candidates for one start have the same row.

    In turn, rows are spread like the ``dispersed`` ones, are hops from the highest peak, and are
    that peak with one coordinate dispersed.
    """
    best, ordered = seen.positions[seen.log_densities.argmax()], np.sort(dispersed, 0)
    ranks = random.random((constants.CANDIDATES, count, len(best))) * (len(ordered) - 1)
    below, columns = ranks.astype(int), np.arange(len(best))
    found = ordered[below, columns] + (ranks - below) * np.diff(ordered, axis=0)[below, columns]
    hops = random.normal(size=found[:, 1::3].shape) * random.random(found[:, 1::3, :1].shape)
    found[:, 1::3] = best + _LONGEST_HOP * hops.clip(-1, 1)
    # Of many coordinates, those in which the peaks differ are the ones worth changing.
    weights = (seen.positions.std(0) / scale).clip(0.01, 3) ** 2
    chosen = random.choice(columns, (count // 3, 1), p=weights / weights.sum())
    found[:, 2::3] = np.where(columns == chosen, found[:, 2::3], best)
    return found
