"""Turns a run of format 1, which named each part of a transition by its class, into format 2."""

from __future__ import annotations

from typing import Any

import torch

from ...transitions import ZERO
from .tuning import FOREIGN, described, rebuilt

_TAGS = {
    "tuple": "sequence",
    "Diagonal": "diagonal metric",
    "Dense": "dense metric",
    "LowRank": "low-rank metric",
    "Plate": "plate",
    "Cycle": "composition",
    "Switch": "mixture",
    "ConditionalDraw": "conditional draw",
    "KineticLangevin": "generalised HMC",
    "Metropolis": "Metropolis-Hastings",
    "ModeJump": "mode jump",
    "LabelledJump": "mode jump with labels",
    "WalkMove": "random walk",
    "CrankNicolsonMove": "Crank-Nicolson move",
    "ForeignMove": "user's move",
    "Resampling": "iterated SIR",
    "Interleaved": "iterated SIR with local moves",
    "State": "state",
    "StepSize": "step size",
    "Estimate": "gradient estimate",
    "StochasticLangevin": "stochastic-gradient Langevin",
    "Student": "Student-t",
    "Groups": "independent groups",
    "Sweep": "sweep",
    "Interwoven": "interweaving",
    "StretchMove": "scale move",
    "Reference": "tempering reference",
    "Rung": "tempered density",
    "Ladder": "parallel tempering",
    "UnadjustedLangevin": "unadjusted Langevin",
    "Whole": "whole support",
    "Nearby": "nearby integers",
    "Leap": "distant integers",
    "Conditional": "conditional density",
    "Within": "Gibbs block",
}
_FIELDS = {
    "KineticLangevin": {"duration": "length", "learns_duration": "learns_length"},
    "StochasticLangevin": {"strain": "energy_error"},
    "ForeignMove": {"own_scale": "is_constrained"},
}


def from_format_1(run: dict[str, Any]) -> dict[str, Any]:
    return {"remedies": []} | run | {"chains": [chain and _chain(chain) for chain in run["chains"]]}


def _chain(record: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in record.items() if key != "strays"}
    return kept | {
        "state": record["state"]["fields"],
        "tuning": _part(record["tuning"]),
        "other_modes": record.get("strays", []),
    }


def _part(stored: Any) -> Any:
    """A part that has no counterpart passes for a user's, so that its chain warms up again."""
    if not isinstance(stored, dict) or "kind" not in stored:
        return stored
    name, fields = stored["kind"], stored["fields"]
    renamed = _FIELDS.get(name, {})
    fields = {renamed.get(key, key): _part(part) for key, part in fields.items()}
    if name == "KineticLangevin" and fields.pop("is_mala", False):
        name = "MALA"
    if name == "FittedMove":
        within_move = fields["block"]["place"].removesuffix("/block")
        fields["block"] = {"place": f"{within_move}/proposal/block"}
        proposal = {"kind": "Student-t proposal", "fields": fields}
        return {"kind": "independent move", "fields": {"proposal": proposal}}
    if name == "Student":
        unset = {"kind": "Student-t", "fields": fields | {"log_det": ZERO, "log_constant": ZERO}}
        return described(rebuilt(unset, (), torch.device("cpu")).reshaped(), ())
    return {"kind": _TAGS.get(name, FOREIGN + name), "fields": fields}
