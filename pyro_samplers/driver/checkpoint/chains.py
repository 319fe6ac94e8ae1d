"""A chain's state as tensors and plain values, for a file or for another process."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ...chains.history import History
from ...chains.state import ChainState, Warmup
from ...compiler.sources import release_digest
from ...kernels.chain import warmed_up
from ...kernels.sampler import Sampler
from ..chains import Chains
from .file import digest
from .tuning import TuningMisfit, described, named_parts, rebuilt


def chain_record(chain: ChainState, sampler: Sampler) -> dict[str, Any]:
    """The record of a chain that has finished warm-up."""
    return {
        "state": described(chain.state, ())["fields"],
        "tuning": described(chain.transition, sampler.transition, sampler.plan.compiled),
        "thinning": int(chain.thinning),
        "autocorrelation_time": float(chain.warmup.autocorrelation_time),
        "random_state": chain.random_state,
        "history": chain.history.record(),
        "other_modes": [position.tolist() for position in chain.warmup.other_modes],
    }


def chain_from(record: Mapping[str, Any], sampler: Sampler, fresh: ChainState) -> ChainState:
    """The chain of a record. ``fresh`` is the same chain before its warm-up."""
    target = sampler.plan.target
    warmup = Warmup(
        fresh.warmup.steps,
        other_modes=tuple(np.array(position) for position in record["other_modes"]),
        autocorrelation_time=record["autocorrelation_time"],
    )
    return ChainState(
        rebuilt(record["tuning"], sampler.transition, target.device, sampler.plan.compiled),
        rebuilt({"kind": "state", "fields": record["state"]}, fresh.state, target.device),
        record["thinning"],
        record["random_state"],
        warmup,
        History.from_record(record["history"], target.unconstrained),
    )


def retuned(record: Mapping[str, Any], sampler: Sampler, fresh: ChainState) -> ChainState:
    """The chain of a record with its past, warmed up again from where it was."""
    plan = sampler.plan
    state = plan.density(record["state"]["position"].to(plan.target.device))
    history = History.from_record(record["history"], plan.target.unconstrained)
    chain = fresh._replace(state=state, random_state=record["random_state"], history=history)
    return warmed_up(sampler, chain)


def warmup_record(chain: ChainState, chains: Chains, number: int) -> dict[str, Any] | None:
    """The record of a chain that has begun warm-up and has no draws, and None for any other.

    Stages and densities are stored as their places in the chain as it began, which its seed gives
    again. Only the same code can read a record. One that is of no use is passed over, since the
    chain has no draws to lose and can begin its warm-up again.
    """
    if chain.history.length or chain is chains.initial[number]:
        return None
    origin = _origin(chains, number)
    with suppress(TypeError, ValueError, RuntimeError):  # a part that cannot be copied or compared
        return {
            "schedule": _schedule_digest(origin, chains),
            "progress": described((_progress(chain),), origin, chains.plan.compiled),
            "random_state": chain.random_state,
        }
    return None


def resumed(record: Mapping[str, Any] | None, chains: Chains, number: int) -> ChainState:
    """The chain of a record, or the chain as it is in ``chains`` if the record does not fit."""
    chain, origin = chains.states[number], _origin(chains, number)
    if record and record.get("schedule") == _schedule_digest(origin, chains):
        with suppress(TuningMisfit):
            plan = chains.plan
            (stored,) = rebuilt(record["progress"], origin, plan.target.device, plan.compiled)
            return stored._replace(random_state=record["random_state"], history=chain.history)
    return chain


def _progress(chain: Any) -> Any:
    return chain._replace(random_state=None, history=None).noting(values=())


def _origin(chains: Chains, number: int) -> tuple[Any, ...]:
    """The chain as it began, and all else that its stages can put into it."""
    chain, compiled = chains.initial[number], chains.plan.compiled
    bound = tuple(map(_bound_to, chain.warmup.schedule))
    return _progress(chain), bound, compiled.density, compiled.with_gradient


def _bound_to(stage: Any) -> Any:
    if isinstance(stage, partial):
        return *stage.args, *stage.keywords.values()
    return getattr(stage, "__self__", None)


def _schedule_digest(origin: Any, chains: Chains) -> str:
    """A digest of the code, schedule and arithmetic, on which each place's meaning depends."""
    parts = [(path, getattr(part, "func", part)) for path, part in named_parts(origin)]
    names = [(path, getattr(part, "__name__", type(part).__name__)) for path, part in parts]
    backend = chains.plan.compiled.backend
    return digest([release_digest().hex(), names, backend.name, backend.remedies])
