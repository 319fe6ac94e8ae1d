"""The clocks that every sampler is held to."""

import time
from collections.abc import Callable
from typing import Any

from benchmarks.plan import Job
from benchmarks.reference.database import Arrays

Figures = dict[str, Any]
Run = Callable[[int], Arrays]  # seed -> site -> (chain, draw, *site_shape)


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    """The shortest wall time of some calls, since interference only ever adds time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def cold_and_warm(set_up: Callable[[], Run], job: Job, *, set_up_compiles: bool) -> Figures:
    """Time whole runs, warm-up included.

    Cold is from just after the imports to the first run's draws, so it includes compiling. Warm is
    a second run with a new seed, which reuses compiled code and nothing else. Without a second
    run, the first one's sampling counts as warm if all compiling was done before it.
    """
    clock = time.process_time if job.on_one_thread else time.perf_counter
    start = clock()
    run = set_up()
    ready = clock()
    draws = {"cold": run(job.seed)}
    end = clock()
    figures: Figures = {"draws": draws, "cold_s": end - start}
    if job.repeat:
        draws["warm"] = run(job.seed + 1)
        figures["warm_s"] = clock() - end
    elif set_up_compiles:
        draws["warm"] = draws["cold"]
        figures["warm_s"] = end - ready
    return figures
