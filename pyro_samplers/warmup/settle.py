"""Tune a kernel's own transition, and find how many of them make a draw worth about one."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..chains.chain import Chain, Trace
from ..transitions import adapt, responds
from .mixing import worst_autocorrelation_time

MAX_THINNING = 1024
_MOST_EVALUATIONS_PER_DRAW = 8192
_MEASURABLE_TIME = 3.0  # a short round underestimates a longer one


def settle(chain: Chain, run: Callable[[int], Trace], count: int, most_thinning: int) -> float:
    """Run rounds of ``count`` draws. Returns the worst autocorrelation time, in transitions."""
    chain.thinning, is_discrete = 1, chain.problem.target.is_discrete.numpy(force=True)
    trace = run(count // 2 + 1) if responds(chain.transition, "tuned") else None
    while True:
        chain.transition = adapt(chain.transition, "tuned", trace)
        trace = run(count)
        cost = trace.stats.evaluations.mean() / chain.thinning
        most_thinning = min(most_thinning, affordable_thinning(cost))
        time = chain.thinning * worst_autocorrelation_time(trace.states.position, is_discrete)
        if time <= _MEASURABLE_TIME * chain.thinning or time > _MEASURABLE_TIME * most_thinning:
            return time
        chain.thinning = min(math.ceil(time / 2), most_thinning)


def affordable_thinning(evaluations_per_transition: float) -> int:
    """Long trajectories lower the cap, or a hopeless chain would run for hours."""
    affordable = _MOST_EVALUATIONS_PER_DRAW / max(evaluations_per_transition, 1)
    return min(math.ceil(affordable), MAX_THINNING)


def thinning_for(time: float, uses_gradient: bool) -> int:
    """With a margin for rare, long stays in the tails, which warm-up is too short to see.

    They are likelier the slower the chain, and where no gradient leads back from a tail.
    """
    margin = min(max(time / 2, 1.0), 1.5) * (1 if uses_gradient else 1.8)
    return min(math.ceil(time * margin - 0.25), MAX_THINNING)
