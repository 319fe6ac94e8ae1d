"""Cut a long function into parts, which LLVM compiles one at a time.

LLVM takes more than linear time for one function, and cannot be interrupted within it.
"""

from __future__ import annotations

import re
from collections.abc import Callable

_MAX_PART_LINES = 4000
_NAME = re.compile(r"%v\d+")
_DEFINITION = re.compile(r"^(%v\d+) = (fcmp|icmp|and i1|or i1)?", re.MULTILINE)


def partition(steps: list[list[str]], reserve: Callable[[int], int]) -> list[list[str]]:
    """The lines of each part, given those of steps that run once each and share only scalars.

    A scalar reaches later parts through a place in the frame, which ``reserve`` gives.
    """
    if sum(map(len, steps)) <= 2 * _MAX_PART_LINES:
        return [[line for step in steps for line in step]]
    parts: list[list[list[str]]] = [[]]
    origins: dict[str, tuple[list[str], str]] = {}  # each name's step and type
    places: dict[str, int] = {}
    visible, length, start = set[str](), 0, reserve(0)
    for step in map(list, steps):
        if length and length + len(step) > _MAX_PART_LINES:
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
        origins |= {n: (step, "i1" if flag else "double") for n, flag in _DEFINITION.findall(text)}
        parts[-1].append(step)
        length += len(step)
    reserve(len(places))
    return [[line for step in part for line in step] for part in parts]
