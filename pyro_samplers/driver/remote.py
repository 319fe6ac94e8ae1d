"""Sends whole chains to an executor. A worker makes its chain from the recipe, as we would."""

from __future__ import annotations

from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Executor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch

from ..kernels.mark import Mark
from ..kernels.run import one_blas_thread
from ..target import PYRO_LOCK, ModelError
from .checkpoint.chains import chain_record, mark_from
from .checkpoint.identity import density_probes, misfit_of_densities
from .ensemble import Ensemble, Recipe
from .turns import TURN_SECONDS, Turn

_MOST_CELLS_PER_BLOCK = 2**20


def send_chains(
    ensemble: Ensemble, draws: int, executor: Executor
) -> Generator[Turn | None, None, None]:
    """As ``take_turns``, with one turn for each chain."""
    pending = {}
    try:
        for chain, count in enumerate(ensemble.counts):
            if count < draws:
                pending[executor.submit(_Job.of(ensemble, chain, draws).run)] = chain
        while pending:
            finished, _ = wait(pending, TURN_SECONDS, FIRST_COMPLETED)
            for future in finished:
                chain, (values, record) = pending.pop(future), future.result()
                mark = mark_from(record, ensemble.runs[chain])
                yield Turn(chain, ensemble.layout, values, mark)
            if not finished:
                yield None
    finally:
        for future in pending:
            future.cancel()


@dataclass(frozen=True)
class _Job:
    """It gives the same result wherever and however often it runs, so it can be retried."""

    recipe: Recipe
    chain: int
    draws: int
    record: dict[str, Any] | None  # None before warm-up
    probes: dict[str, Any]
    default_dtype: torch.dtype
    default_device: torch.device
    param_store: Any

    @staticmethod
    def of(ensemble: Ensemble, chain: int, draws: int) -> _Job:
        mark = ensemble.marks[chain]
        with PYRO_LOCK:
            probes = density_probes(ensemble.plan, [ensemble.runs[chain].chain.state.position])
            store = pyro.get_param_store().get_state()
        record = chain_record(mark, ensemble.plan) if mark else None
        defaults = torch.get_default_dtype(), torch.get_default_device()
        return _Job(ensemble.recipe, chain, draws, record, probes, *defaults, store)

    def run(self) -> tuple[np.ndarray, dict[str, Any]]:
        with PYRO_LOCK:
            torch.set_default_dtype(self.default_dtype)
            if self.default_device != torch.get_default_device():
                torch.set_default_device(self.default_device)
            pyro.get_param_store().set_state(self.param_store)
            ensemble = Ensemble.replayed(self.recipe)
        if misfit := misfit_of_densities(self.probes, ensemble.plan):
            raise ModelError(
                f"The model is not the same on the worker: {misfit}. Pass its data as arguments of "
                "run rather than in globals, and give the workers the same code."
            )
        run, spans = ensemble.runs[self.chain], ensemble.plan.target.constrained.spans
        columns = np.r_[tuple(spans[name] for name in ensemble.layout.shapes)]
        block, blocks = max(_MOST_CELLS_PER_BLOCK // len(run.chain.state.values), 1), []
        with one_blas_thread():
            if self.record:
                mark_from(self.record, run).restore(run)
            else:
                run.warm_up()
            while remaining := self.draws - run.history.count:
                blocks.append(run.draw(min(remaining, block))[:, columns])
        return np.concatenate(blocks), chain_record(Mark.of(run), run.plan)
