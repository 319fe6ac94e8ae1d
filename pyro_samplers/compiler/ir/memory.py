"""Buffers as values: each write gives a new version of a buffer, and a read names its version."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..runtime.symbols import Symbol
from .nodes import Domain, Known, Node, shared

LANES = 8  # elements that a loop handles at a time
MAX_SCALARS = 4  # an axis up to this long is never a loop
IDENTITIES = {"add": 0.0, "mul": 1.0, "max": -math.inf, "min": math.inf, "log1p": 0.0}


class Window(NamedTuple):
    """The addresses that a loop nest visits. An empty domain is a single element."""

    offset: int
    domain: Domain = ()
    strides: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.domain)

    def bounds(self) -> tuple[int, int]:
        reaches = [(n - 1) * stride for n, stride in zip(self.domain, self.strides, strict=True)]
        return (
            self.offset + sum(reach for reach in reaches if reach < 0),
            self.offset + sum(reach for reach in reaches if reach > 0),
        )

    def shifted(self, by: int) -> Window:
        return Window(self.offset + by, self.domain, self.strides)


class Store(NamedTuple):
    window: Window
    combine: str | None  # add, mul, max or min, if the old value counts
    overrun: bool  # the last vector may be written whole, as only padding follows


class Address(NamedTuple):
    """An argument of a call: a pointer into one of the call's operands."""

    operand: int
    offset: int = 0


class Draws(NamedTuple):
    """A fill of a buffer by one call of a sampler for each element, with parameters from others."""

    symbol: Symbol
    size: int
    kinds: list[str]  # of the result, and then of each parameter
    offsets: tuple[int, ...]  # of the parameters in their buffers


GENERATOR = "generator"  # a pointer that every native function is handed


def whole(size: int) -> Window:
    return Window(0, (size,), (1,)) if size > 1 else Window(0)


def pack(sizes: Iterable[int], start: int = 0) -> tuple[list[int], int]:
    """Offsets of regions that follow one another, each long one padded, and where they end."""
    offsets, end = [], start
    for size in sizes:
        unit = LANES if size > MAX_SCALARS else 1
        offsets.append(end + -end % unit)
        end = offsets[-1] + size + -size % unit
    return offsets, end


def allocate(size: int, depth: int) -> Node:
    """A buffer that is written anew on each pass through the loops around it."""
    return Node("allocate", detail=size, depth=depth)


def table(values: np.ndarray) -> Node:
    return shared("table", (), Known(values.ravel()))


def data_behind(node: Node) -> np.ndarray | None:
    """An array that has every value of a node, if the node is data."""
    if node.op == "constant":
        return np.array([node.detail])
    holder = node.args[0] if node.op == "load" else node
    return holder.detail.doubles() if holder.op in ("column", "table") else None


def load(memory: Node, window: Window) -> Node:
    return shared("load", (memory,), window, window.domain)


def gather(memory: Node, offset: int, index: Node) -> Node:
    return shared("gather", (memory, index), offset, index.domain)


def store(
    memory: Node, window: Window, value: Node, combine: str | None = None, overrun: bool = False
) -> Node:
    return Node("store", (memory, value), Store(window, combine, overrun))


def scatter(memory: Node, domain: Domain, index: Node, value: Node, combine: str | None) -> Node:
    return Node("scatter", (memory, value, index), Store(Window(0, domain), combine, False))


def join(memory: Node, writes: Iterable[Node]) -> Node:
    """The version of ``memory`` after writes that do not overlap."""
    return Node("join", (memory, *writes))


def call(symbol: Symbol, operands: tuple[Node, ...], *arguments: object) -> Node:
    """Call a C function that writes to its first operand.

    An argument is an ``Address``, ``GENERATOR``, an int passed by value, or bytes passed by
    reference, as Fortran wants them.
    """
    return Node("call", operands, (symbol, arguments))
