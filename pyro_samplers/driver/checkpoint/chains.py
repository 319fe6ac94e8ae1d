"""A chain's state as tensors and plain values, for a file or for another process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...chains.history import History
from ...chains.state import ChainState, Warmup
from ...kernels.chain import warmed_up
from ...kernels.sampler import Sampler
from .tuning import described, rebuilt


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
