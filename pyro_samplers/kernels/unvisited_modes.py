"""The warning of a mode that warm-up's multi-start search reached and the draws never did."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from torch import Tensor

from ..chains.runner import Runner
from ..chains.state import ChainState, Warmup
from ..geometry import Diagonal, Fit, Metric
from ..geometry.metric import MAX_DENSE_SIZE
from ..transitions import Block, Composition, Conditional, Density
from ..warmup.adaptation import run_stages
from ..warmup.constants import MOST_OUTLYING
from ..warmup.explorer import start_exploring
from ..warmup.multistart import outlying
from ..warmup.windows import InitialWindows, SlowWindows, estimate_of
from .plan import Plan

_LEAST_DRAWS = 40
_MOST_WEIGHED = 2
_MOST_SCOUTING_DRAWS = 200
MOST_WEIGHED_WHOLE = 32  # coordinates
_DRIFT = 3.0  # a chain that climbs out of a funnel's neck varies so much more in log density
LEAST_MASS = 0.03  # as a multiple of that of the chain's own mode


@np.errstate(all="ignore")
def unvisited_mode_warnings(
    plan: Plan, chains: Sequence[ChainState], count: int, for_modes: str
) -> list[str]:
    """Start a chain where the optimiser stopped, and see whether it stays away with a like mass."""
    modes = [mode for chain in chains for mode in chain.warmup.other_modes]
    if not modes or len(chains[0].history.kept(count)) < _LEAST_DRAWS:
        return []
    draws = np.concatenate([chain.history.positions(count) for chain in chains])
    steps, current = chains[0].warmup.steps, chains[0].state.position
    whole, size = plan.with_gradient or plan.density, len(current)
    differing = ((mode, _differing(mode, draws)) for mode in modes)
    for mode, columns in islice((pair for pair in differing if len(pair[1])), _MOST_WEIGHED):
        block = Block.where(np.isin(np.arange(size), columns))
        density = whole if len(columns) == size else Conditional(whole, block, current)
        for there in fits_from(plan, steps, density, current.new_tensor(mode[columns])):
            if not _is_beyond(there.positions, draws[:, columns], there.metric):
                break
        else:
            *_, current_mode = fits_from(plan, steps, density, block.take(current))
            drifts = there.log_densities.std() > _DRIFT * max(current_mode.log_densities.std(), 1)
            if not drifts and there.log_mass() > current_mode.log_mass() + math.log(LEAST_MASS):
                return [
                    "Warm-up saw another mode of comparable mass, which the draws never visit. Use "
                    f"{for_modes} to weigh the modes. If they may be copies, as with a mixture's "
                    "swapped labels, order the labels instead."
                ]
    return []


def fits_from(plan: Plan, steps: int, density: Density, position: Tensor) -> Iterator[Fit]:
    """A quick fit and a thorough one, by a new chain, which leaves the run's draws as they are."""
    runner, steps = Runner(plan.compiled), min(max(steps, _LEAST_DRAWS), _MOST_SCOUTING_DRAWS)
    chain = ChainState(Composition(()), density(position), warmup=Warmup(steps))
    chain = start_exploring(runner, chain, density)
    for stage in InitialWindows(steps), SlowWindows((steps // 2, steps)):
        chain = run_stages(runner, chain, stage)
        yield estimate_of(chain)


def _differing(mode: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The coordinates to move in. The noise of many would drown a comparison of masses."""
    few, size = outlying(mode, draws), len(mode)
    if size > MAX_DENSE_SIZE or (size > MOST_WEIGHED_WHOLE and 0 < len(few) < MOST_OUTLYING):
        return few
    return np.arange(size) if _is_beyond(mode[None], draws, Diagonal(draws.std(0))) else few


def _is_beyond(points: np.ndarray, draws: np.ndarray, metric: Metric) -> bool:
    """Whether a gap parts them along the line between their means, which is too long for chance."""
    points, draws = (metric.whiten(rows - draws.mean(0)) for rows in (points, draws))
    line = points.mean(0)
    return line @ line > 16 + len(line) and (points @ line).min() > (draws @ line).max()
