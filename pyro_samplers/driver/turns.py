"""Chains take short turns on a few threads, so that all advance together and can stop soon."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from ..kernels.mark import Mark
from ..kernels.run import ChainRun
from ..target import Layout
from .interrupts import CtrlC
from .vectorised import Batcher

TURN_SECONDS = 0.1
# So short a turn is mostly Python, and threads would only fight over the GIL. Chains therefore go
# one at a time until a turn takes longer.
_BRIEF_SECONDS = 0.015
_MOST_CELLS_PER_TURN = 2**20
_TORCH_DRAWS_PER_TURN = 8  # not by the clock, as users' code may share a generator between chains
_BATCH_TRANSITIONS_PER_TURN = 64


class Turn(NamedTuple):
    chain: int
    layout: Layout  #: of the values
    values: np.ndarray  #: a draw in each row
    mark: Mark  #: the chain after them
    seconds_per_draw: float = 0.0


def take_turns(
    runs: Sequence[ChainRun], draws: int, threads: int
) -> Generator[Turn | None, None, None]:
    """Bring each chain to ``draws``. Yields None now and then while nothing has finished."""

    def work(chain: int, count: int) -> Turn:
        run = runs[chain]
        if not run.history.count:
            start = time.perf_counter()
            run.warm_up()
            count = next_count(chain, (time.perf_counter() - start) / max(run.warmup.draws_made, 1))
            count = count if run.warmup.steps and run.chain.thinning <= 4 else 1
        start = time.perf_counter()
        values = run.draw(count)
        seconds = (time.perf_counter() - start) / count
        return Turn(chain, run.plan.target.constrained, values, Mark.of(run), seconds)

    def next_count(chain: int, seconds_per_draw: float) -> int:
        run = runs[chain]
        fitting = int(TURN_SECONDS / (seconds_per_draw + 1e-9)) if native else _TORCH_DRAWS_PER_TURN
        most = min(draws - run.history.count, _MOST_CELLS_PER_TURN // len(run.chain.state.values))
        return max(1, min(fitting, most))

    def follow(turn: Turn) -> list[tuple[int, int]]:
        done = runs[turn.chain].history.count == draws
        return [] if done else [(turn.chain, next_count(turn.chain, turn.seconds_per_draw))]

    native = runs[0].plan.problem.native
    waiting = deque((chain, 1) for chain, run in enumerate(runs) if run.history.count < draws)
    if not native:  # torch holds the GIL and Pyro's handlers are global, so threads would not help
        while waiting:
            turn = work(*waiting.popleft())
            waiting += follow(turn)
            yield turn
        return
    ctrl_c, pending, is_parallel = CtrlC(), set[Future[Turn]](), False
    with ctrl_c.noted(), ThreadPoolExecutor(min(threads, len(runs))) as pool:
        try:
            while waiting or pending:
                with ctrl_c.held():
                    patience = TURN_SECONDS if is_parallel else _BRIEF_SECONDS
                    finished, pending = wait(pending, patience, FIRST_COMPLETED)
                    is_parallel = is_parallel or bool(pending and not finished)
                    errors = [error for future in finished if (error := future.exception())]
                    turns = [future.result() for future in finished if not future.exception()]
                    waiting += [job for turn in turns for job in follow(turn)]
                    while waiting and (is_parallel or not pending):
                        pending.add(pool.submit(work, *waiting.popleft()))
                yield from turns
                if errors:
                    raise errors[0]
                if not turns:
                    yield None
        finally:
            for run in runs:
                run.chain.stream.stop()
            pool.shutdown(cancel_futures=True)


def take_turns_together(
    runs: Sequence[ChainRun], draws: int, accept: Callable[[Turn], None]
) -> Generator[Turn | None, None, None]:
    """As ``take_turns``, in batches. Each is accepted whole, so that a checkpoint splits none."""
    batcher, layout = Batcher(runs[0].plan), runs[0].plan.target.constrained
    yield from batcher.warm_up([run for run in runs if not run.history.count])
    most = _BATCH_TRANSITIONS_PER_TURN // max(run.chain.thinning for run in runs)
    most = min(max(most, 1), runs[0].chain.capacity)
    while (least := min(run.history.count for run in runs)) < draws:
        behind = {chain: run for chain, run in enumerate(runs) if run.history.count == least}
        ahead = [run.history.count for run in runs if run.history.count > least]
        blocks = batcher.draw(list(behind.values()), min(least + most, draws, *ahead) - least)
        turns = [
            Turn(chain, layout, values, Mark.of(run))
            for (chain, run), values in zip(behind.items(), blocks, strict=True)
        ]
        for turn in turns:
            accept(turn)
        yield from turns
