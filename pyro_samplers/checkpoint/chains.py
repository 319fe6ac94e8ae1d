"""A chain's mark as tensors and plain values, each under the name of its field."""

from __future__ import annotations

import typing
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..geometry import Metric
from ..health import History
from ..kernels.mark import Mark
from ..kernels.run import ChainRun

_METRICS = {kind.__name__: kind for kind in typing.get_args(Metric)}  # warm-up may swap them
_PLAIN = (bool, int, float, str)


class TuningMisfit(Exception):
    """The transition is not built as it was when its tuning was stored."""

    def __str__(self) -> str:
        return "The transition changed its structure in warm-up, or differs between releases."


def chain_record(mark: Mark) -> dict[str, Any]:
    return {
        "position": _own_copy(mark.state.position),
        "state": _described(mark.state),
        "tuning": _described(mark.transition),
        "thinning": int(mark.thinning),
        "autocorrelation_time": float(mark.autocorrelation_time),
        "random_state": mark.random_state,
        "history": mark.history.record(),
    }


def mark_from(record: Mapping[str, Any], run: ChainRun) -> Mark:
    plan, device = run.plan, run.plan.target.device
    return Mark(
        _filled(plan.transition, record["tuning"], device),
        _filled(run.chain.state, record["state"], device),
        record["thinning"],
        record["autocorrelation_time"],
        record["random_state"],
        History.from_record(record["history"], plan.target.unconstrained),
    )


def retuned_mark(record: Mapping[str, Any], run: ChainRun) -> Mark:
    """Keep the chain's past, and warm it up again from where it was."""
    plan = run.plan
    run.chain.state = plan.density(record["position"].to(plan.target.device))
    run.chain.random_state = record["random_state"]
    run.warm_up()
    run.history = History.from_record(record["history"], plan.target.unconstrained)
    return Mark.of(run)


def _described(nest: Any) -> Any:
    """Functions are left out. The plan supplies them again."""
    if isinstance(nest, Tensor):
        return _own_copy(nest)
    if isinstance(nest, tuple):
        fields = {name: _described(part) for name, part in _named(nest).items()}
        return {"kind": type(nest).__name__, "fields": fields}
    return nest if type(nest) in _PLAIN else None


def _filled(template: Any, stored: Any, device: torch.device) -> Any:
    if isinstance(stored, dict) and stored["kind"] in _METRICS:
        kind = _METRICS[stored["kind"]]
        template = kind._make([torch.empty(0)] * len(kind._fields))
    if isinstance(template, tuple) and isinstance(stored, dict):
        parts, fields = _named(template), stored["fields"]
        if stored["kind"] != type(template).__name__ or parts.keys() != fields.keys():
            raise TuningMisfit
        filled = [_filled(part, fields[name], device) for name, part in parts.items()]
        return tuple.__new__(type(template), filled)
    if isinstance(stored, Tensor) and (template is None or isinstance(template, Tensor)):
        return stored.to(device, copy=True)
    if isinstance(stored, Tensor | dict) or isinstance(template, Tensor | tuple):
        raise TuningMisfit
    return template if stored is None else stored


def _named(nest: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(getattr(nest, "_fields", map(str, range(len(nest)))), nest, strict=True))


def _own_copy(tensor: Tensor) -> Tensor:
    """A view would be saved with all of its base."""
    return tensor.detach().to("cpu", copy=True)
