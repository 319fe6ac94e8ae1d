"""Cut a long function into parts, which LLVM compiles one at a time.

LLVM takes more than linear time for one function, and cannot be interrupted within it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

_MAX_PART_LINES = 4000
_NAME = re.compile(r"%v\d+")
_DEFINITION = re.compile(r"^(%v\d+) = (?:(fcmp|icmp|and i1|or i1)|load (ptr))?", re.MULTILINE)


class Part(NamedTuple):
    """Lines that run once, or once for each ``%panel`` if it is worth starting some threads."""

    lines: list[str]
    threads: int = 0


def partition(steps: list[Part], reserve: Callable[[int], int]) -> list[Part]:
    """Gather steps that share only scalars and pointers into parts. One with threads stays apart.

    A value reaches later parts through a place in the frame, which ``reserve`` gives.
    """
    lines = [line for step in steps for line in step.lines]
    if len(lines) <= 2 * _MAX_PART_LINES and not any(step.threads for step in steps):
        return [Part(lines)]
    parts: list[list[Part]] = []
    origins: dict[str, tuple[list[str], str]] = {}  # each name's step and type
    places: dict[str, int] = {}
    visible, length, start = set[str](), 0, reserve(0)
    for given, threads in steps:
        step = list(given)
        if not parts or threads or parts[-1][0].threads or length + len(step) > _MAX_PART_LINES:
            parts.append([])
            visible, length = set(), 0
        text = "\n".join(step)
        for name in dict.fromkeys(_NAME.findall(text)):
            if name in origins and name not in visible:
                source, kind = origins[name]
                is_stored = name in places
                place = places.setdefault(name, start + len(places))
                find = f"{name}.at = getelementptr double, ptr %frame, i64 {place}"
                source += [] if is_stored else [find, f"store {kind} {name}, ptr {name}.at"]
                step[:0] = find, f"{name} = load {kind}, ptr {name}.at"
            visible.add(name)
        for name, flag, pointer in _DEFINITION.findall(text):
            origins[name] = step, "i1" if flag else pointer or "double"
        parts[-1].append(Part(step, threads))
        length += len(step)
    reserve(len(places))
    return [Part([line for x in part for line in x.lines], part[0].threads) for part in parts]
