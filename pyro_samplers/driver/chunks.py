"""Advances chains a short chunk at a time, so that all move together and can stop soon."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from ..chains.runner import Runner
from ..chains.state import ChainState
from ..compiler import reporting_to
from ..kernels.chain import sample, warmup
from ..kernels.sampler import Sampler
from ..target import Layout
from ..warmup.sharing import is_at, may_borrow, may_lend
from .interrupts import CtrlC
from .lending import REPLAY, Lending

CHUNK_SECONDS = 0.1
# So short a chunk is mostly Python, and threads would only fight over the GIL. Chains therefore go
# one at a time until a chunk takes longer.
_BRIEF_SECONDS = 0.015
_MOST_CELLS_PER_CHUNK = 2**20
_TORCH_DRAWS_PER_CHUNK = 8  # not by the clock, as users' code may share a generator between chains


class Chunk(NamedTuple):
    """Some windows of one chain's warm-up, some draws, or both."""

    number: int  #: of the chain
    chain: ChainState  #: after them
    layout: Layout  #: of the values
    values: np.ndarray  #: a draw in each row, without those of warm-up
    seconds_per_draw: float = np.inf


Chunks = Generator[Chunk | None, None, None]  #: None now and then while nothing has finished
_Job = tuple[int, ChainState, float]  # with the chain's number and its seconds for a draw


def on_threads(
    sampler: Sampler, chains: Mapping[int, ChainState], first: ChainState, draws: int, threads: int
) -> Chunks:
    """Bring each chain to ``draws``. On the torch back end they take turns on this thread.

    ``first`` is the run's first chain as it was before warm-up.
    """
    compiled, layout = sampler.plan.compiled, sampler.plan.target.drawn
    runners = {number: Runner(compiled) for number in (*chains, REPLAY)}
    lending = Lending(chains, first)

    def advance(number: int, chain: ChainState, seconds_per_draw: float) -> Chunk:
        start, runner, chain = time.perf_counter(), runners[number], chain.noting(values=())
        made = chain.warmup.draws_made
        while chain.warmup.schedule:
            chain, seconds = warmup(chain, runner), time.perf_counter() - start
            is_due = seconds > CHUNK_SECONDS or is_at(chain, may_borrow, may_lend)
            if chain.warmup.schedule and (is_due or not compiled.native):
                return Chunk(number, chain, layout, np.empty((0, layout.size)))
            is_timed = chain.warmup.draws_made > made and chain.thinning <= 4
            seconds_per_draw = seconds / (chain.warmup.draws_made - made) if is_timed else np.inf
        fitting = int(CHUNK_SECONDS / (seconds_per_draw + 1e-9))
        if not compiled.native:
            fitting = _TORCH_DRAWS_PER_CHUNK if seconds_per_draw < np.inf else 1
        most = min(draws - chain.history.length, _MOST_CELLS_PER_CHUNK // (layout.size or 1))
        start, count = time.perf_counter(), max(1, min(fitting, most))
        chain, values = sample(sampler, chain, count, runner)
        return Chunk(number, chain, layout, values, (time.perf_counter() - start) / count)

    def advance_until_stopped(number: int, *job: Any) -> Chunk:
        """A window of warm-up may compile, which the end of the run must not wait for."""
        with reporting_to(lambda stage: runners[number].stream.interrupt_if_stopped()):
            return advance(number, *job)

    def jobs(number: int, chain: ChainState, seconds_per_draw: float = np.inf) -> list[_Job]:
        ready = lending.released(number, chain) if chain.history.length < draws else {}
        return [(n, each, seconds_per_draw) for n, each in ready.items()]

    def following(chunk: Chunk) -> list[_Job]:
        return jobs(chunk.number, chunk.chain, chunk.seconds_per_draw)

    waiting = deque(job for number, chain in chains.items() for job in jobs(number, chain))
    if not compiled.native:  # torch holds the GIL, and Pyro's handlers are global
        while waiting:
            chunk = advance(*waiting.popleft())
            waiting += following(chunk)
            yield None if chunk.number == REPLAY else chunk
        return
    ctrl_c, pending, is_parallel = CtrlC(), set[Future[Chunk]](), False
    with ctrl_c.noted(), ThreadPoolExecutor(min(threads, len(chains))) as pool:
        try:
            while waiting or pending:
                with ctrl_c.held():
                    patience = CHUNK_SECONDS if is_parallel else _BRIEF_SECONDS
                    finished, pending = wait(pending, patience, FIRST_COMPLETED)
                    is_parallel = is_parallel or bool(pending and not finished)
                    errors = [error for future in finished if (error := future.exception())]
                    chunks = [future.result() for future in finished if not future.exception()]
                    waiting += [job for chunk in chunks for job in following(chunk)]
                    while waiting and (is_parallel or not pending):
                        pending.add(pool.submit(advance_until_stopped, *waiting.popleft()))
                chunks = [chunk for chunk in chunks if chunk.number != REPLAY]
                yield from chunks
                if errors:
                    raise errors[0]
                if not chunks:
                    yield None
        finally:
            for runner in runners.values():
                runner.stream.stop()
            pool.shutdown(cancel_futures=True)
