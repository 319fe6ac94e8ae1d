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

from ...chains.backend import Restart
from ...chains.runner import one_blas_thread
from ...compiler import NotCompilable
from ...diagnostics.warning import warn
from ...kernels import Plan
from ...target import SumsOut
from ..chains import Chains, RunConfig
from . import file
from .chains import chain_from, chain_record, resumed, retuned, warmup_record
from .draws import draws_record, values_from
from .file import CheckpointError
from .fingerprint import Fingerprint, misfit_of_fingerprint
from .identity import (
    density_probes,
    identity,
    misfit_of_densities,
    misfit_of_format_1,
    misfit_of_identity,
)
from .tuning import TuningMisfit

_CHAINS_PROBED = 4
_STALE = 0.01  # nats, by which a stored log density may be off
_FINGERPRINTS: WeakKeyDictionary[Chains, Fingerprint] = WeakKeyDictionary()


class Checkpoint:
    """A run's file, with the draws of each chain or its progress in warm-up."""

    def __init__(self, path: str | os.PathLike[str], interval: float = 0.0) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
            raise ValueError(f"A checkpoint needs the path of a file, not {path!r}.")
        self.path, self._interval = Path(path).expanduser().resolve(), interval
        self._tried, self._written = time.monotonic(), list[object]()  # of the last write
        self._is_failing = False

    def write(self, chains: Chains) -> None:
        """Write the file. Any failure is raised as an OSError."""
        try:
            file.write(self.path, _record(chains))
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
        self._written, self._is_failing = _progress(chains), False

    def update(self, chains: Chains) -> None:
        """Write if the interval has passed."""
        if time.monotonic() - self._tried >= self._interval and self._written != _progress(chains):
            chains.verify()
            self._write_or_warn(chains)

    def finish(self, chains: Chains, may_raise: bool = True) -> None:
        """Write if any chain has moved on."""
        if self._written != _progress(chains):
            (self.write if may_raise else self._write_or_warn)(chains)

    def _write_or_warn(self, chains: Chains) -> None:
        try:
            self.write(chains)
        except OSError as error:
            was_failing, self._is_failing = self._is_failing, True
            if not was_failing:
                warn([str(error)])

    def open(self, config: RunConfig, any_warmup: bool) -> Chains:
        """Continue from the file, or begin it. ``any_warmup`` accepts the file's warmup_steps."""
        self._written, self._is_failing = [], False
        if not self.path.exists():
            chains = Chains(config)
            self._write_or_warn(chains)
            return chains
        stored = file.read(self.path)
        config = replace(config, random_state=stored["random_state"], fallback=stored["fallback"])
        config = replace(config, remedies=tuple(stored["remedies"]))
        config = replace(config, may_sum_out=SumsOut(stored.get("sums_out", 0)))
        if any_warmup:
            config = replace(config, warmup_steps=stored["identity"]["settings"]["warmup_steps"])
        chains = Chains.replayed(config)
        if misfit := misfit_of_identity(stored["identity"], chains):
            raise CheckpointError.at(self.path, misfit)
        if misfit := _misfit_of_model(stored, chains.plan):
            raise CheckpointError.at(self.path, f"the model or its data have changed, as {misfit}")
        while True:
            try:
                self._restore(chains, stored["chains"])
                for chain, record in enumerate(stored.get("warmup", ())):
                    chains.states[chain] = resumed(record, chains, chain)
                    chains.warmup_steps_done[chain] = chains.states[chain].warmup.steps_done
                if (
                    "fingerprint" not in stored
                    or stored["probes"]["backend"] != chains.plan.backend
                ):
                    _adopt_density(chains)
                break
            except (NotCompilable, Restart) as error:
                if (again := chains.restarted(error)) is None:
                    raise
                chains = again
        self._tried, self._written = time.monotonic(), _progress(chains)
        return chains

    def _restore(self, chains: Chains, records: list[Any]) -> None:
        started = {chain: record for chain, record in enumerate(records) if record}
        chains.reserve(max((record["history"]["count"] for record in started.values()), default=0))
        is_retuned = False
        for chain, record in started.items():
            chains.kept[chain, : record["history"]["count"]] = values_from(record)
            try:
                chains.states[chain] = chain_from(record, chains.sampler, chains.states[chain])
            except TuningMisfit:
                with one_blas_thread():
                    chains.states[chain] = retuned(record, chains.sampler, chains.states[chain])
                is_retuned = True
        if is_retuned:
            message = (
                f"The tuning in {self.path.name} does not fit the kernel as it now is, so the "
                "chains kept their draws and warmed up again."
            )
            warn([message])


def _progress(chains: Chains) -> list[object]:
    return [
        chain.history.length or (len(chain.warmup.schedule), chain.warmup.draws_made)
        for chain in chains.states
    ]


def _adopt_density(chains: Chains) -> None:
    """Evaluate again the chains of another back end or format, whose density rounded otherwise."""
    plan, positions = chains.plan, []
    for chain, each in enumerate(chains.states):
        if each.history.length:
            positions.append(each.state.position)
            state = plan.density(each.state.position)
            if _STALE < abs(state.log_density - each.state.log_density) < math.inf:
                chains.states[chain] = each._replace(state=state)  # or it might never move
    if positions:
        plan.compiled.check_rounding(torch.stack(positions))


def _misfit_of_model(stored: dict[str, Any], plan: Plan) -> str:
    if "fingerprint" not in stored:
        return misfit_of_format_1(stored["probes"], plan)
    # Native code also knows the model as it was, if a global changed between run and save.
    is_native = stored["probes"]["backend"] == plan.backend == "native"
    return misfit_of_fingerprint(stored["fingerprint"], plan) or (
        misfit_of_densities(stored["probes"], plan) if is_native else ""
    )


def _record(chains: Chains) -> dict[str, Any]:
    records: list[Any] = [None] * len(chains.states)
    dtypes = chains.dtypes(chains.shortest)
    for chain, each in enumerate(chains.states):
        if each.history.length:
            figures = file.plain(chains.tuning_report(chain))
            records[chain] = {
                **chain_record(each, chains.sampler),
                **draws_record(chains, chain, dtypes),
                "figures": {key: x for key, x in figures.items() if file.is_plain(x)},
            }
    plan = chains.plan
    states = [each.state for each in chains.states if each.history.length][:_CHAINS_PROBED]
    positions = [*plan.compiled.examples, *[state.position for state in states]]
    if chains not in _FINGERPRINTS:
        _FINGERPRINTS[chains] = Fingerprint(plan)
    return {
        "identity": identity(chains),
        "fingerprint": _FINGERPRINTS[chains].record(state.values for state in states),
        "probes": density_probes(plan, positions),
        "random_state": chains.config.random_state,
        "fallback": chains.config.fallback,
        "remedies": list(chains.config.remedies),
        "sums_out": int(chains.config.may_sum_out),
        "chains": records,
        "warmup": [warmup_record(each, chains, chain) for chain, each in enumerate(chains.states)],
    }
