"""The checkpoint of a whole run. docs/long-runs.md describes its contents."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...diagnostics.warning import warn
from ...kernels.run import one_blas_thread
from ..ensemble import Ensemble, Recipe
from . import file
from .chains import chain_record, mark_from, retuned_mark
from .file import CheckpointError
from .identity import density_probes, identity, misfit_of_densities, misfit_of_identity
from .tuning import TuningMisfit


class Checkpoint:
    """A chain still in warm-up is not stored, since the recipe gives the same one again."""

    def __init__(self, path: str | os.PathLike[str], interval: float = 0.0) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
            raise ValueError(f"A checkpoint needs the path of a file, not {path!r}.")
        self.path, self._interval = Path(path).expanduser().resolve(), interval
        self._written: tuple[float, list[int]] = time.monotonic(), []

    def write(self, ensemble: Ensemble) -> None:
        plan, marks, counts = ensemble.plan, ensemble.marks, ensemble.counts
        chains = [
            chain_record(mark, plan)
            | {
                "draws": {
                    name: x[chain, : counts[chain]].clone() for name, x in ensemble.kept.items()
                }
            }
            if mark
            else None
            for chain, mark in enumerate(marks)
        ]
        positions = [*plan.problem.examples, *[mark.state.position for mark in marks if mark]]
        run = {
            "identity": identity(ensemble),
            "probes": density_probes(plan, positions),
            "random_state": ensemble.recipe.random_state,
            "fallback": ensemble.recipe.fallback,
            "chains": chains,
        }
        file.write(self.path, run)
        self._written = time.monotonic(), counts

    def update(self, ensemble: Ensemble, wait: bool) -> None:
        """Write if there are new draws; with ``wait``, only once the interval has passed."""
        when, counts = self._written
        is_early = wait and time.monotonic() - when < self._interval
        if not is_early and counts != ensemble.counts:
            self.write(ensemble)

    def open(self, recipe: Recipe, any_warmup: bool) -> Ensemble:
        """Continue from the file, or begin it. ``any_warmup`` accepts the file's warmup_steps."""
        if not self.path.exists():
            ensemble = Ensemble(recipe)
            self.write(ensemble)
            return ensemble
        stored = file.read(self.path)
        recipe = replace(recipe, random_state=stored["random_state"], fallback=stored["fallback"])
        if any_warmup:
            recipe = replace(recipe, warmup_steps=stored["identity"]["settings"]["warmup_steps"])
        ensemble = Ensemble.replayed(recipe)
        if misfit := misfit_of_identity(stored["identity"], ensemble):
            raise CheckpointError.at(self.path, misfit)
        if misfit := misfit_of_densities(stored["probes"], ensemble.plan):
            raise CheckpointError.at(self.path, f"the model or its data have changed, as {misfit}")
        self._restore(ensemble, stored["chains"])
        self._written = time.monotonic(), ensemble.counts
        return ensemble

    def _restore(self, ensemble: Ensemble, chains: list[Any]) -> None:
        started = {chain: record for chain, record in enumerate(chains) if record}
        ensemble.reserve(
            max((record["history"]["count"] for record in started.values()), default=0)
        )
        retuned = False
        for chain, record in started.items():
            for name, draws in record["draws"].items():
                ensemble.kept[name][chain, : len(draws)] = draws
            try:
                ensemble.marks[chain] = mark_from(record, ensemble.runs[chain])
            except TuningMisfit:
                with one_blas_thread():
                    ensemble.marks[chain] = retuned_mark(record, ensemble.runs[chain])
                retuned = True
        if retuned:
            message = (
                f"The tuning in {self.path.name} does not fit the kernel as it now is, so the "
                "chains kept their draws and warmed up again."
            )
            warn([message])
