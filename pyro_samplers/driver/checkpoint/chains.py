"""A chain's mark as tensors and plain values, for a file or for another process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...diagnostics.history import History
from ...kernels import Plan
from ...kernels.mark import Mark
from ...kernels.run import ChainRun
from .tuning import described, rebuilt


def chain_record(mark: Mark, plan: Plan) -> dict[str, Any]:
    return {
        "state": described(mark.state, ()),
        "tuning": described(mark.transition, plan.transition),
        "thinning": int(mark.thinning),
        "autocorrelation_time": float(mark.autocorrelation_time),
        "random_state": mark.random_state,
        "history": mark.history.record(),
        "strays": [stray.tolist() for stray in mark.strays],
    }


def mark_from(record: Mapping[str, Any], run: ChainRun) -> Mark:
    plan, device = run.plan, run.plan.target.device
    return Mark(
        rebuilt(record["tuning"], plan.transition, device),
        rebuilt(record["state"], run.chain.state, device),
        record["thinning"],
        record["autocorrelation_time"],
        record["random_state"],
        History.from_record(record["history"], plan.target.unconstrained),
        [np.array(stray) for stray in record.get("strays", [])],
    )


def retuned_mark(record: Mapping[str, Any], run: ChainRun) -> Mark:
    """Keep the chain's past, and warm it up again from where it was."""
    plan = run.plan
    run.chain.state = plan.density(record["state"]["fields"]["position"].to(plan.target.device))
    run.chain.random_state = record["random_state"]
    run.warm_up()
    run.history = History.from_record(record["history"], plan.target.unconstrained)
    return Mark.of(run)
