"""The checkpoint of a whole run. docs/long-runs.md describes its contents."""

from __future__ import annotations

import math
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...chains.problem import Restart
from ...compiler import NotCompilable
from ...diagnostics.warning import warn
from ...kernels import Plan
from ...kernels.run import one_blas_thread
from ..ensemble import Ensemble, Recipe
from . import file
from .chains import chain_record, mark_from, retuned_mark
from .draws import draws_record, values_from
from .file import CheckpointError
from .fingerprint import Fingerprint, misfit_of_fingerprint
from .identity import (
    density_probes,
    identity,
    misfit_of_densities,
    misfit_of_first_densities,
    misfit_of_identity,
)
from .tuning import TuningMisfit

_CHAINS_PROBED = 4
_STALE = 0.01  # nats, by which a stored log density may be off
_FINGERPRINTS: WeakKeyDictionary[Ensemble, Fingerprint] = WeakKeyDictionary()


class Checkpoint:
    """A chain still in warm-up is not stored, since the recipe gives the same one again."""

    def __init__(self, path: str | os.PathLike[str], interval: float = 0.0) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
            raise ValueError(f"A checkpoint needs the path of a file, not {path!r}.")
        self.path, self._interval = Path(path).expanduser().resolve(), interval
        self._tried, self._counts = time.monotonic(), list[int]()  # of the last write
        self._is_failing = False

    def write(self, ensemble: Ensemble) -> None:
        """Raises an OSError, whatever the cause."""
        try:
            file.write(self.path, _record(ensemble))
        except Exception as error:
            # Torch reports a full disk as an error of its own, while handling the system's.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(
                f"Cannot write the checkpoint {self.path} ({type(cause).__name__}: {cause}). Any "
                "earlier file there is whole, the draws are still in memory, and mcmc.save(path) "
                "can write them elsewhere."
            ) from error
        finally:
            self._tried = time.monotonic()
        self._counts, self._is_failing = ensemble.counts, False

    def update(self, ensemble: Ensemble) -> None:
        """Write if the interval has passed."""
        if time.monotonic() - self._tried >= self._interval and self._counts != ensemble.counts:
            ensemble.verify()
            self._write_or_warn(ensemble)

    def finish(self, ensemble: Ensemble, may_raise: bool = True) -> None:
        """Write if there are new draws."""
        if self._counts != ensemble.counts:
            (self.write if may_raise else self._write_or_warn)(ensemble)

    def _write_or_warn(self, ensemble: Ensemble) -> None:
        try:
            self.write(ensemble)
        except OSError as error:
            was_failing, self._is_failing = self._is_failing, True
            if not was_failing:
                warn([str(error)])

    def open(self, recipe: Recipe, any_warmup: bool) -> Ensemble:
        """Continue from the file, or begin it. ``any_warmup`` accepts the file's warmup_steps."""
        self._counts, self._is_failing = [], False
        if not self.path.exists():
            ensemble = Ensemble(recipe)
            self._write_or_warn(ensemble)
            return ensemble
        stored = file.read(self.path)
        recipe = replace(recipe, random_state=stored["random_state"], fallback=stored["fallback"])
        recipe = replace(recipe, remedies=tuple(stored.get("remedies", ())))
        if any_warmup:
            recipe = replace(recipe, warmup_steps=stored["identity"]["settings"]["warmup_steps"])
        ensemble = Ensemble.replayed(recipe)
        if misfit := misfit_of_identity(stored["identity"], ensemble):
            raise CheckpointError.at(self.path, misfit)
        if misfit := _misfit_of_model(stored, ensemble.plan):
            raise CheckpointError.at(self.path, f"the model or its data have changed, as {misfit}")
        while True:
            try:
                self._restore(ensemble, stored["chains"])
                if (
                    "fingerprint" not in stored
                    or stored["probes"]["backend"] != ensemble.plan.backend
                ):
                    _adopt_density(ensemble)
                break
            except (NotCompilable, Restart) as error:
                if (again := ensemble.restarted(error)) is None:
                    raise
                ensemble = again
        self._tried, self._counts = time.monotonic(), ensemble.counts
        return ensemble

    def _restore(self, ensemble: Ensemble, chains: list[Any]) -> None:
        started = {chain: record for chain, record in enumerate(chains) if record}
        ensemble.reserve(
            max((record["history"]["count"] for record in started.values()), default=0)
        )
        retuned = False
        for chain, record in started.items():
            ensemble.kept[chain, : record["history"]["count"]] = values_from(record)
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


def _adopt_density(ensemble: Ensemble) -> None:
    """For chains of another back end or of the first release, whose density rounded otherwise."""
    plan, positions = ensemble.plan, []
    for chain, mark in enumerate(ensemble.marks):
        if mark:
            positions.append(mark.state.position)
            state = plan.density(mark.state.position)
            if _STALE < abs(state.log_density - mark.state.log_density) < math.inf:
                ensemble.marks[chain] = mark._replace(state=state)  # or it might never move
    if positions:
        plan.problem.check_rounding(torch.stack(positions))


def _misfit_of_model(stored: dict[str, Any], plan: Plan) -> str:
    if "fingerprint" not in stored:
        return misfit_of_first_densities(stored["probes"], plan)
    # Native code also knows the model as it was, if a global changed between run and save.
    is_native = stored["probes"]["backend"] == plan.backend == "native"
    return misfit_of_fingerprint(stored["fingerprint"], plan) or (
        misfit_of_densities(stored["probes"], plan) if is_native else ""
    )


def _record(ensemble: Ensemble) -> dict[str, Any]:
    chains: list[Any] = [None] * len(ensemble.runs)
    dtypes = ensemble.dtypes(ensemble.shortest)
    for chain, (run, mark) in enumerate(zip(ensemble.runs, ensemble.marks, strict=True)):
        if mark:
            chains[chain] = chain_record(mark, run.plan) | draws_record(ensemble, chain, dtypes)
            figures = file.plain(run.figures(mark.transition))
            chains[chain]["figures"] = {key: x for key, x in figures.items() if file.is_plain(x)}
    plan, states = ensemble.plan, [mark.state for mark in ensemble.marks if mark][:_CHAINS_PROBED]
    positions = [*plan.problem.examples, *[state.position for state in states]]
    if ensemble not in _FINGERPRINTS:
        _FINGERPRINTS[ensemble] = Fingerprint(plan)
    return {
        "identity": identity(ensemble),
        "fingerprint": _FINGERPRINTS[ensemble].record(state.values for state in states),
        "probes": density_probes(plan, positions),
        "random_state": ensemble.recipe.random_state,
        "fallback": ensemble.recipe.fallback,
        "remedies": list(ensemble.recipe.remedies),
        "chains": chains,
    }
