"""Sends whole chains to an executor. A worker makes its chain from the config, as we would."""

from __future__ import annotations

import traceback
from concurrent.futures import FIRST_COMPLETED, Executor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..chains.runner import one_blas_thread
from ..chains.state import ChainState
from ..target import ModelError
from .chains import Chains, RunConfig
from .checkpoint.chains import chain_from, chain_record, resumed, warmup_record
from .checkpoint.fingerprint import Fingerprint, misfit_of_fingerprint
from .chunks import CHUNK_SECONDS, Chunk, Chunks, on_threads
from .globals import Globals


class RemoteTraceback(Exception):
    """Where on a worker an error was raised, which pickling would lose."""


def send_chains(chains: Chains, draws: int, executor: Executor) -> Chunks:
    """Bring each chain to ``draws``, in one chunk. An error waits for the tasks under way."""
    pending, failure, settings = {}, None, Globals()
    fingerprint = Fingerprint(chains.plan, is_thorough=False).record()
    try:
        for chain, state in enumerate(chains.states):
            if state.history.length < draws:
                record = _record(state, chains, chain)
                job = _Job(chains.config, chain, draws, record, fingerprint, settings)
                pending[executor.submit(job.run)] = chain
    except Exception as error:
        failure = error
    try:
        while pending:
            finished, _ = wait(pending, CHUNK_SECONDS, FIRST_COMPLETED)
            for future in finished:
                chain = pending.pop(future)
                try:
                    result = future.result()
                except Exception as error:
                    result = _Result(error=error)
                failure = failure or result.failure()
                if result.record:
                    state = _chain(result.record, chains, chain)
                    yield Chunk(chain, state, chains.layout, result.values)
            if failure:
                pending = {task: chain for task, chain in pending.items() if not task.cancel()}
            if not finished:
                yield None
    finally:
        for future in pending:
            future.cancel()
        if failure:  # also if Ctrl-C ends the wait
            raise failure


def _record(chain: ChainState, chains: Chains, number: int) -> dict[str, Any] | None:
    if chain.warmup.schedule:
        return warmup_record(chain, chains, number)
    return chain_record(chain, chains.sampler)


def _chain(record: dict[str, Any] | None, chains: Chains, number: int) -> ChainState:
    if record and "tuning" in record:
        return chain_from(record, chains.sampler, chains.initial[number])
    return resumed(record, chains, number)


class _Result(NamedTuple):
    """The draws that a task made, the chain after them, and what stopped it early."""

    values: Any = None
    record: dict[str, Any] | None = None
    error: Exception | None = None
    trace: str = ""

    def failure(self) -> Exception | None:
        if self.error and not self.error.__traceback__:
            self.error.__cause__ = RemoteTraceback(self.trace)
        return self.error


@dataclass(frozen=True)
class _Job:
    """It gives the same result wherever and however often it runs, so it can be retried."""

    config: RunConfig
    chain: int
    draws: int
    record: dict[str, Any] | None  # None before warm-up
    fingerprint: dict[str, Any]
    settings: Globals  # last, so that it is unpickled after the kernel

    def run(self) -> _Result:
        with self.settings.applied(), one_blas_thread(1):
            chains = Chains.replayed(self.config)
            if misfit := misfit_of_fingerprint(self.fingerprint, chains.plan):
                raise ModelError(
                    f"The model is not the same on the worker: {misfit}. Pass its data as "
                    "arguments of run rather than in globals, and give the workers the same code."
                )
            return self._draw(chains)

    def _draw(self, chains: Chains) -> _Result:
        sampler, state = chains.sampler, _chain(self.record, chains, self.chain)
        spans = sampler.plan.target.drawn.spans
        columns = np.r_[tuple(spans[name] for name in chains.layout.shapes)]
        blocks, result = [], _Result()
        chunks = on_threads(sampler, {self.chain: state}, chains.initial[0], self.draws, threads=1)
        try:
            with closing(chunks):
                for chunk in filter(None, chunks):
                    blocks.append(chunk.values[:, columns])
                    state = chunk.chain
        except Exception as error:
            result = _Result(error=error, trace=traceback.format_exc())
        if not blocks:
            return result
        record = _record(state, chains, self.chain)
        return result._replace(values=np.concatenate(blocks), record=record)
