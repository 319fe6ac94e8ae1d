"""Chains take short turns on a few threads, so that all advance together and can stop soon."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from .kernels.run import ChainRun

_TURN_SECONDS = 0.1
_MOST_CELLS_PER_TURN = 2**20
_TORCH_DRAWS_PER_TURN = 8  # not by the clock, as users' code may share a generator between chains


class Turn(NamedTuple):
    chain: int
    values: np.ndarray  #: a draw in each row
    seconds_per_draw: float


def take_turns(
    runs: Sequence[ChainRun], draws: int, threads: int
) -> Generator[Turn | None, None, None]:
    """Warm each chain up and draw from it. Yields None now and then while nothing has finished."""

    def work(chain: int, count: int) -> Turn:
        run = runs[chain]
        if not run.history.count:
            start = time.perf_counter()
            run.warm_up()
            count = next_count(chain, (time.perf_counter() - start) / max(run.warmup.draws_made, 1))
            count = count if run.warmup.steps and run.chain.thinning <= 4 else 1
        start = time.perf_counter()
        return Turn(chain, run.draw(count), (time.perf_counter() - start) / count)

    def next_count(chain: int, seconds_per_draw: float) -> int:
        run = runs[chain]
        fitting = (
            int(_TURN_SECONDS / (seconds_per_draw + 1e-9)) if native else _TORCH_DRAWS_PER_TURN
        )
        most = min(draws - run.history.count, _MOST_CELLS_PER_TURN // len(run.chain.state.values))
        return max(1, min(fitting, most))

    def follow(turn: Turn) -> list[tuple[int, int]]:
        done = runs[turn.chain].history.count == draws
        return [] if done else [(turn.chain, next_count(turn.chain, turn.seconds_per_draw))]

    native = runs[0].plan.problem.native
    waiting = deque((chain, 1) for chain in range(len(runs)))
    if not native:  # torch holds the GIL and Pyro's handlers are global, so threads would not help
        while waiting:
            turn = work(*waiting.popleft())
            waiting += follow(turn)
            yield turn
        return
    with ThreadPoolExecutor(min(threads, len(runs))) as pool:
        try:
            pending = {pool.submit(work, *job) for job in waiting}
            while pending:
                finished, pending = wait(pending, _TURN_SECONDS, FIRST_COMPLETED)
                turns = [future.result() for future in finished]
                pending |= {pool.submit(work, *job) for turn in turns for job in follow(turn)}
                yield from turns
                if not turns:
                    yield None
        finally:
            for run in runs:
                run.chain.stream.stop()
            pool.shutdown(cancel_futures=True)
