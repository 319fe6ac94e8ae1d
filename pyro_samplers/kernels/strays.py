"""Notices a mode that warm-up's rival starts reached and the draws never did."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from ..chains.chain import Chain
from ..geometry import Diagonal, Fit, Metric
from ..transitions import Cycle, Density
from ..warmup.explore import Explorer

if TYPE_CHECKING:
    from .run import ChainRun

_LEAST_DRAWS = 40
_MOST_SCOUTED = 2
_MOST_SCOUTING_DRAWS = 200
LEAST_MASS = 0.03  # as a multiple of that of the chain's own mode


@np.errstate(all="ignore")
def stray_concerns(runs: Sequence[ChainRun], count: int) -> list[str]:
    """Start a chain where a rival stopped, and see whether it stays away with a like mass."""
    strays = [stray for run in runs for stray in run.warmup.strays]
    if not strays or len(runs[0].history.kept(count)) < _LEAST_DRAWS:
        return []
    draws = np.concatenate([run.history.positions(count) for run in runs])
    spread, plan = Diagonal(draws.std(0)), runs[0].plan
    density = plan.with_gradient or plan.density
    unvisited = [stray for stray in strays if _is_beyond(stray[None], draws, spread)]
    for stray in unvisited[:_MOST_SCOUTED]:
        for there in fits_from(runs[0], density, plan.example.new_tensor(stray)):
            if not _is_beyond(there.positions, draws, there.metric):
                break
        else:
            *_, home = fits_from(runs[0], density, runs[0].chain.state.position)
            if there.log_mass() > home.log_mass() + math.log(LEAST_MASS):
                return [
                    "Warm-up saw another mode of comparable mass, which the draws never visit. Use "
                    "Tempered to weigh the modes. If they may be copies, as with a mixture's "
                    "swapped labels, order the labels instead."
                ]
    return []


def fits_from(run: ChainRun, density: Density, position: Tensor) -> Iterator[Fit]:
    """A quick one and a thorough one, by a new chain, which leaves the run's draws as they are."""
    plan, steps = run.plan, min(max(run.warmup.steps, _LEAST_DRAWS), _MOST_SCOUTING_DRAWS)
    chain = Chain(plan.problem, Cycle(()), density(position), seed=0)
    explorer = Explorer(chain, chain.run, density)
    yield (fit := explorer.scout(chain.state, budget=steps))
    yield explorer.refine(fit, [steps // 2, steps])


def _is_beyond(points: np.ndarray, draws: np.ndarray, metric: Metric) -> bool:
    """Whether a gap parts them along the line between their means, which is too long for chance."""
    points, draws = (metric.whiten(rows - draws.mean(0)) for rows in (points, draws))
    line = points.mean(0)
    return line @ line > 16 + len(line) and (points @ line).min() > (draws @ line).max()
