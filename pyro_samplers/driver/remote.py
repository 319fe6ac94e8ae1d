"""Sends whole chains to an executor. A worker makes its chain from the recipe, as we would."""

from __future__ import annotations

import traceback
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Executor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..kernels.run import one_blas_thread
from ..target import ModelError
from .checkpoint.chains import chain_record, mark_from
from .checkpoint.fingerprint import Fingerprint, misfit_of_fingerprint
from .ensemble import Ensemble, Recipe
from .globals import Globals
from .turns import TURN_SECONDS, Turn, take_turns


class RemoteTraceback(Exception):
    """Where on a worker an error was raised, which pickling would lose."""


def send_chains(
    ensemble: Ensemble, draws: int, executor: Executor
) -> Generator[Turn | None, None, None]:
    """As ``take_turns``, with one turn for each chain. An error waits for the tasks under way."""
    pending, failure, settings = {}, None, Globals()
    fingerprint = Fingerprint(ensemble.plan, is_thorough=False).record()
    try:
        for chain, (run, mark) in enumerate(zip(ensemble.runs, ensemble.marks, strict=True)):
            if ensemble.count(chain) < draws:
                record = chain_record(mark, run.plan) if mark else None
                job = _Job(ensemble.recipe, chain, draws, record, fingerprint, settings)
                pending[executor.submit(job.run)] = chain
    except Exception as error:
        failure = error
    try:
        while pending:
            finished, _ = wait(pending, TURN_SECONDS, FIRST_COMPLETED)
            for future in finished:
                chain = pending.pop(future)
                try:
                    result = future.result()
                except Exception as error:
                    result = _Result(error=error)
                failure = failure or result.failure()
                if result.record:
                    mark = mark_from(result.record, ensemble.runs[chain])
                    yield Turn(chain, ensemble.layout, result.values, mark)
            if failure:
                pending = {task: chain for task, chain in pending.items() if not task.cancel()}
            if not finished:
                yield None
    finally:
        for future in pending:
            future.cancel()
        if failure:  # also if Ctrl-C ends the wait
            raise failure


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

    recipe: Recipe
    chain: int
    draws: int
    record: dict[str, Any] | None  # None before warm-up
    fingerprint: dict[str, Any]
    settings: Globals  # last, so that it is unpickled after the kernel

    def run(self) -> _Result:
        with self.settings.applied(), one_blas_thread():
            ensemble = Ensemble.replayed(self.recipe)
            if misfit := misfit_of_fingerprint(self.fingerprint, ensemble.plan):
                raise ModelError(
                    f"The model is not the same on the worker: {misfit}. Pass its data as "
                    "arguments of run rather than in globals, and give the workers the same code."
                )
            return self._draw(ensemble)

    def _draw(self, ensemble: Ensemble) -> _Result:
        run, spans = ensemble.runs[self.chain], ensemble.plan.target.constrained.spans
        columns = np.r_[tuple(spans[name] for name in ensemble.layout.shapes)]
        if self.record:
            mark_from(self.record, run).restore(run)
        blocks, mark, result = [], None, _Result()
        try:
            with closing(take_turns([run], self.draws, threads=1)) as turns:
                for turn in filter(None, turns):
                    blocks.append(turn.values[:, columns])
                    mark = turn.mark
        except Exception as error:
            result = _Result(error=error, trace=traceback.format_exc())
        if mark is None:
            return result
        return result._replace(values=np.concatenate(blocks), record=chain_record(mark, run.plan))
