"""A tuned transition as tensors and plain values, each under the name of its field.

Warm-up may replace whole parts, so each is stored with the tag of its kind. A function is stored as
its place in the untuned transition, which the plan builds again.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .kinds import KINDS, TAGS

FOREIGN = "user:"  #: before the name of a class that is not ours
_PLAIN = (bool, int, float, str, type(None))


class TuningMisfit(Exception):
    """A stored part, or the place of a function, no longer exists."""


def described(pytree: Any, untuned: Any) -> Any:
    places = dict(_parts(untuned, ""))

    def describe(part: Any, path: str) -> Any:
        if isinstance(part, Tensor):
            return part.detach().to("cpu", copy=True)  # a view would be saved with all of its base
        if isinstance(part, tuple):
            fields = {name: describe(item, f"{path}/{name}") for name, item in _named(part).items()}
            return {"kind": _tag(type(part)), "fields": fields}
        if isinstance(part, np.generic):
            return part.item()
        if type(part) in _PLAIN:
            return part
        equal = (
            p for p in (path, *places) if type(places.get(p)) is type(part) and places[p] == part
        )
        return {"place": next(equal, None)}

    return describe(pytree, "")


def rebuilt(stored: Any, untuned: Any, device: torch.device) -> Any:
    places = dict(_parts(untuned, ""))
    kinds = _foreign_kinds([type(part) for part in places.values() if isinstance(part, tuple)])

    def build(part: Any, path: str) -> Any:
        if isinstance(part, Tensor):  # a count that is on the host needs no wait for the device
            was = places.get(path, part)
            is_on_host = not part.dim() and getattr(was, "is_cpu", True)
            return part.to("cpu" if is_on_host else device, copy=True)
        if not isinstance(part, dict):
            return part
        if "place" in part:
            if isinstance(places.get(part["place"], ()), tuple | Tensor):
                raise TuningMisfit("Warm-up added a function that the untuned transition lacks.")
            return places[part["place"]]
        fields = {name: build(item, f"{path}/{name}") for name, item in part["fields"].items()}
        kind: Any = KINDS.get(part["kind"]) or kinds.get(part["kind"])
        if kind is tuple:
            return tuple(fields.values())
        # A field that a later release adds needs a default.
        if kind and {*kind._fields} == {*fields, *kind._field_defaults}:
            return kind(**fields)
        raise TuningMisfit(f"There is no {part['kind']} with the fields {list(fields)}.")

    return build(stored, "")


def _tag(kind: type) -> str:
    return TAGS.get(kind, FOREIGN + kind.__name__)


def _foreign_kinds(in_use: list[type]) -> dict[str, type]:
    """The named tuples of users that are in use, and those beside them, which warm-up may add."""
    foreign = [kind for kind in in_use if kind not in TAGS]
    modules = filter(None, (sys.modules.get(kind.__module__) for kind in foreign))
    found = [item for module in modules for item in vars(module).values()] + foreign
    return {_tag(x): x for x in found if type(x) is type and hasattr(x, "_fields")}


def _parts(pytree: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, pytree
    if isinstance(pytree, tuple):
        for name, part in _named(pytree).items():
            yield from _parts(part, f"{path}/{name}")


def _named(pytree: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(getattr(pytree, "_fields", map(str, range(len(pytree)))), pytree, strict=True))
