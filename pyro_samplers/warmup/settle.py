"""Tune a kernel's own transition, and find how many of them make a draw worth about one."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..chain import Chain, Trace
from ..transitions import adapt
from .mixing import worst_autocorrelation_time

MAX_THINNING = 1024
_MEASURABLE_TIME = 3.0  # a short round underestimates a longer one
_TIME_AIMED_AT = 1.15


def settle(chain: Chain, run: Callable[[int], Trace], count: int, thinning: int | None) -> None:
    """``thinning`` is None to choose it."""
    chain.thinning = 1
    chain.transition = adapt(chain.transition, "tuned", run(count // 2 + 1))
    while True:
        trace = run(count)
        time = worst_autocorrelation_time(trace.states.position)
        most = thinning or MAX_THINNING
        if time <= _MEASURABLE_TIME or chain.thinning * time / _MEASURABLE_TIME > most:
            break
        chain.transition = adapt(chain.transition, "tuned", trace)
        chain.thinning = min(math.ceil(chain.thinning * time / 2), most)
    needed = math.ceil(chain.thinning * time / _TIME_AIMED_AT - 0.25)
    chain.thinning = thinning or min(max(needed, 1), MAX_THINNING)
