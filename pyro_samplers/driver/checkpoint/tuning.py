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

from ...chains.compiled_model import CompiledModel
from ...transitions import Block
from .kinds import KINDS, TAGS

FOREIGN = "user:"  #: before the name of a class that is not ours
_OURS = __name__.partition(".")[0] + "."
_TERMS = "terms"  # the place of the model's terms, which are compiled only when they are needed
_PLAIN = (bool, int, float, str, type(None))


class TuningMisfit(Exception):
    """A stored part, or the place of a function, no longer exists."""


def described(pytree: Any, untuned: Any, compiled: CompiledModel | None = None) -> Any:
    places = dict(named_parts(untuned))
    if compiled and "terms" in vars(compiled):
        places[_TERMS] = compiled.terms

    def describe(part: Any, path: str) -> Any:
        if isinstance(part, Tensor):
            return part.detach().to("cpu", copy=True)  # a view would be saved with all of its base
        if isinstance(part, tuple):
            fields = {name: describe(item, f"{path}/{name}") for name, item in _named(part).items()}
            return {"kind": _tag(type(part)), "fields": fields}
        if isinstance(part, np.ndarray | np.floating):  # in its order, on which rounding depends
            return {"array": torch.from_numpy(np.array(part, order="K"))}
        if isinstance(part, np.generic):
            return part.item()
        if type(part) in _PLAIN:
            return part
        equal = (
            p for p in (path, *places) if type(places.get(p)) is type(part) and places[p] == part
        )
        place = next(equal, None)
        if place is None and isinstance(part, Block):
            return {"block": [[int(start), int(stop)] for start, stop in part.spans]}
        return {"place": place}

    return describe(pytree, "")


def rebuilt(
    stored: Any, untuned: Any, device: torch.device, compiled: CompiledModel | None = None
) -> Any:
    places = dict(named_parts(untuned))
    kinds = _foreign_kinds([type(part) for part in places.values() if isinstance(part, tuple)])

    def build(part: Any, path: str) -> Any:
        if isinstance(part, Tensor):  # a count that is on the host needs no wait for the device
            was = places.get(path, part)
            is_on_host = not part.dim() and getattr(was, "is_cpu", True)
            return part.to("cpu" if is_on_host else device, copy=True)
        if not isinstance(part, dict):
            return part
        if "array" in part:
            return part["array"].numpy().copy(order="K")[()]
        if "block" in part:
            return Block(tuple(map(tuple, part["block"])))
        if compiled and part.get("place") == _TERMS:
            return compiled.terms
        if "place" in part:
            if isinstance(places.get(part["place"], ()), tuple | Tensor):
                raise TuningMisfit("Warm-up added a function that the untuned transition lacks.")
            return places[part["place"]]
        fields = {name: build(item, f"{path}/{name}") for name, item in part["fields"].items()}
        kind: Any = KINDS.get(part["kind"]) or kinds.get(part["kind"]) or _ours(part["kind"])
        if kind is tuple:
            return tuple(fields.values())
        # A field that a later release adds needs a default.
        if kind and {*kind._fields} == {*fields, *kind._field_defaults}:
            return kind(**fields)
        raise TuningMisfit(f"There is no {part['kind']} with the fields {list(fields)}.")

    return build(stored, "")


def _tag(kind: type) -> str:
    """A class's tag. Ours that last only through warm-up have none, and go by their names."""
    prefix = kind.__module__ + "." if kind.__module__.startswith(_OURS) else FOREIGN
    return TAGS.get(kind, prefix + kind.__name__)


def _ours(tag: str) -> type | None:
    module, _, name = tag.rpartition(".")
    kind = getattr(sys.modules.get(module), name, None) if tag.startswith(_OURS) else None
    return kind if hasattr(kind, "_fields") else None


def _foreign_kinds(in_use: list[type]) -> dict[str, type]:
    """The named tuples of users that are in use, and those beside them, which warm-up may add."""
    foreign = [kind for kind in in_use if _tag(kind).startswith(FOREIGN)]
    modules = filter(None, (sys.modules.get(kind.__module__) for kind in foreign))
    found = [item for module in modules for item in vars(module).values()] + foreign
    return {_tag(x): x for x in found if type(x) is type and hasattr(x, "_fields")}


def named_parts(pytree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The whole and each part within it, after its place."""
    yield path, pytree
    if isinstance(pytree, tuple):
        for name, part in _named(pytree).items():
            yield from named_parts(part, f"{path}/{name}")


def _named(pytree: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(getattr(pytree, "_fields", map(str, range(len(pytree)))), pytree, strict=True))
