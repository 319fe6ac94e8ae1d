"""What a chain's draws cost, in work: the elements that operators read and write.

A unit takes about a tenth of a nanosecond. Unlike the clock, work is the same in every run.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ..chains.state import ChainState
from ..compiler import TORCH_WORK, Native
from ..geometry import Dense, LowRank, Sparse
from ..geometry.eigenbasis import Linear
from ..geometry.local_scales import LocalScales
from ..geometry.rotation import Rotation
from ..geometry.transform import Composed
from ..transitions.state import parts_of
from . import constants

_PER_COORDINATE, _PER_NONZERO, _PER_ELEMENT = 35, 22, 3  # of a step, a sparse solve and a product


def step_work(chain: ChainState) -> float:
    """The work of one evaluation by the chain's transition, with its metric and transform."""
    transition, size = chain.transition, len(chain.state.position)
    density: Any = next(parts_of(transition, Native), None)
    work = (density.work if density else TORCH_WORK) + _PER_COORDINATE * size
    learned = next(parts_of(transition, Composed | Linear | LocalScales | Rotation), ())
    work += _PER_ELEMENT * sum(x.numel() for x in parts_of(learned, Tensor))
    match next(parts_of(transition, Dense | LowRank | Sparse), None):
        case Dense():
            work += _PER_ELEMENT * size**2
        case LowRank(directions=directions):
            work += 2 * _PER_ELEMENT * directions.numel()
        case Sparse(directions=directions, used=used):
            work += 2 * _PER_ELEMENT * directions.numel() + _PER_NONZERO * int(used)
    return work


def effective_draw_cost(chain: ChainState) -> float:
    """The evaluations for one effective draw, as the last window showed them."""
    return chain.warmup.autocorrelation_time * chain.warmup.transition_cost


def effective_draw_work(chain: ChainState) -> float:
    return effective_draw_cost(chain) * step_work(chain)


def is_wasteful(chain: ChainState, weight: float, is_compiled: bool = False) -> bool:
    """Whether better coordinates could save more than it costs to learn and compile them.

    ``weight`` is how many times the waste of the last window the run is likely to have.
    """
    size = len(chain.state.position)
    waste = effective_draw_cost(chain) - constants.IDEAL_COST
    work = constants.WORK_TO_LEARN * size + constants.WORK_TO_COMPILE * (not is_compiled)
    price = constants.EVALUATIONS_TO_LEARN + work / step_work(chain)
    return weight * waste * chain.warmup.steps > price


def affordable_rotation(chain: ChainState) -> int:
    """The largest site whose dense rotation would pay, if the chain then mixed about ideally."""
    work = effective_draw_work(chain) / (8 * constants.IDEAL_COST)
    return min(math.isqrt(int(work / (2 * _PER_ELEMENT))), constants.LARGEST_ROTATION)


def draws_to_learn_from(size: int, wanted: int = constants.MOST_DRAWS_PER_FIT) -> int:
    """How many draws to learn coordinates from: enough for their regressions, and few if large."""
    most = min(constants.MOST_DRAWS_PER_FIT, constants.MOST_CELLS_PER_FIT // size)
    return max(min(wanted, most), constants.LEAST_DRAWS_TO_LEARN)


def window_thinning(chain: ChainState, time: float, most: int) -> int:
    """The thinning of a window of adaptation: more if the chain is slow, and less if it is dear."""
    affordable = constants.WINDOW_EVALUATIONS / max(chain.warmup.transition_cost, 1)
    return min(math.ceil(min(time, affordable)), most)


def spare_thinning(chain: ChainState) -> int:
    """The transitions for a draw that would add little to the fixed cost of a run."""
    fixed = constants.WORK_OF_WINDOWS + constants.WORK_TO_COMPILE * bool(chain.warmup.coordinates)
    evaluations = fixed / step_work(chain) + chain.warmup.evaluations
    per_thinning = max(chain.warmup.transition_cost, 1) * chain.warmup.steps
    return int(constants.SPARE_SHARE * evaluations / per_thinning)


def affordable_thinning(chain: ChainState, uses_gradient: bool, needed: float = math.inf) -> int:
    """The most transitions for a draw, so that a chain that mixes badly ends, and warns.

    However dear they are, a draw may have those ``needed``, up to the evaluations that NUTS
    commonly gives one.
    """
    cost = max(chain.warmup.transition_cost, 1)
    least = constants.LEAST_EVALUATIONS if uses_gradient else constants.LEAST_WALK_EVALUATIONS
    evaluations = max(constants.WORK_PER_DRAW / step_work(chain), min(least, needed * cost))
    evaluations = min(evaluations, constants.MOST_EVALUATIONS)
    return min(math.ceil(evaluations / cost), constants.MAX_THINNING)


def is_over_budget(chain: ChainState, uses_gradient: bool = True) -> bool:
    """Whether warm-up has cost more than as many draws may. Then no stage repeats a window."""
    per_step = affordable_thinning(chain, uses_gradient) * max(chain.warmup.transition_cost, 1)
    return chain.warmup.evaluations > per_step * chain.warmup.steps
