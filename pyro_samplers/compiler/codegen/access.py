"""How one pass of a loop nest reads and writes memory, a vector at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..ir.memory import LANES, Window, data_behind
from ..ir.nodes import Node, column_values
from . import totals
from .assembly import VECTOR
from .instructions import Scalars, Vectors

_INDICES = f"<{LANES} x i64>"


class Access:
    """The reads and writes of one pass of a loop nest.

    Buffers are padded, so a whole vector may be read from any of their elements.
    """

    def __init__(self, vectors: Vectors, counters: list[str], length: int, masked: bool) -> None:
        self.code, self.vectors, self.counters = vectors.code, vectors, counters
        self.length, self.lanes = length, range(min(LANES, length))
        self._is_masked = masked

    @cached_property
    def mask(self) -> str | None:
        """The lanes that lie before the end, in a pass that may reach it."""
        if not self._is_masked:
            return None
        if (start := self.counters[-1]).isdigit():
            flags = [f"i1 {int(int(start) + lane < self.length)}" for lane in range(LANES)]
            return f"<{', '.join(flags)}>"
        left = self.vectors.spread(self.code.let(f"sub i64 {self.length}, {start}"), "i64")
        steps = ", ".join(f"i64 {lane}" for lane in range(LANES))
        return self.code.let(f"icmp sgt {_INDICES} {left}, <{steps}>")

    def at(self, base: str, strides: tuple[int, ...], kind: str = "double") -> str:
        for counter, stride in zip(self.counters, strides, strict=True):
            if stride and counter != "0":
                step = counter if stride == 1 else self.code.let(f"mul i64 {counter}, {stride}")
                base = self.code.offset(base, step, kind)
        return base

    def address(self, memory: Node, window: Window) -> str:
        return self.at(self.code.address(memory, window.offset), window.strides)

    def within(self, value: str, otherwise: str) -> str:
        return self.vectors.select(self.mask, value, otherwise) if self.mask else value

    def load_vector(self, address: str) -> str:
        return self.code.let(f"load {VECTOR}, ptr {address}, align 8")

    def store_vector(self, address: str, value: str) -> None:
        self.code.do(f"store {VECTOR} {value}, ptr {address}, align 8")

    def load(self, memory: Node, window: Window) -> str:
        address, stride = self.address(memory, window), window.strides[-1]
        if stride == 0:
            return self.vectors.spread(self.code.let(f"load double, ptr {address}"))
        if stride == 1:
            return self.load_vector(address)
        if stride == -1 and not self.mask:
            return self._reversed(self.load_vector(self.code.offset(address, 1 - LANES)))
        return self.gather(address, [lane * stride for lane in self.lanes])

    def store(self, memory: Node, window: Window, value: str, combine: str | None) -> None:
        address, stride = self.address(memory, window), window.strides[-1]
        if stride != 1:
            return self.scatter(address, [lane * stride for lane in self.lanes], value, combine)
        self.update_vector(address, value, combine)

    def update_vector(self, address: str, value: str, combine: str | None) -> None:
        if combine or self.mask:  # a masked store would be slower than writing old values back
            old = self.load_vector(address)
            value = self.within(
                self.vectors.compute(combine, old, value) if combine else value, old
            )
        self.store_vector(address, value)

    def gather(self, base: str, indices: Sequence[int | str]) -> str:
        code, result = self.code, "zeroinitializer"
        for lane, index in enumerate(indices):
            value = code.let(f"load double, ptr {self._element(base, index, lane, base)}")
            result = code.let(f"insertelement {VECTOR} {result}, double {value}, i32 {lane}")
        return result

    def scatter(
        self, base: str, indices: Sequence[int | str], value: str, combine: str | None
    ) -> None:
        """Write a vector at varying positions, lane by lane, since indices may repeat."""
        spare = self.code.offset("%frame", self.code.reserve(1)) if self.mask else base
        for lane, index in enumerate(indices):
            address = self._element(base, index, lane, spare)
            store_scalar(self.vectors.scalars, address, self.vectors.lane(value, lane), combine)

    def add_to_runs(self, base: str, indices: Sequence[str], value: str) -> None:
        """A scatter-add by a sorted index, where each lane would wait for the last one's store."""
        code, scalars = self.code, self.vectors.scalars
        same, mixed, after = (code.name() for _ in range(3))
        is_same = code.let(f"icmp eq i64 {indices[0]}, {indices[-1]}")
        code.enter(same, f"i1 {is_same}, label {same}, label {mixed}")
        total = totals.finish(self.vectors, "add", [value])
        store_scalar(scalars, code.offset(base, indices[0]), total, "add")
        code.enter(mixed, f"label {after}")
        self.scatter(base, indices, value, "add")
        code.enter(after)

    def indices(self, node: Node) -> list[str]:
        indices = self.vectors.index(node)
        return [self.vectors.lane(indices, lane, _INDICES) for lane in self.lanes]

    def _element(self, base: str, index: int | str, lane: int, spare: str) -> str:
        """The address of one lane's element. Lanes past the end point at a harmless place."""
        address = self.code.offset(base, index)
        if not self.mask or lane < self.length % LANES:
            return address
        active = self.vectors.lane(self.mask, lane, self.vectors.boolean)
        return self.code.let(f"select i1 {active}, ptr {address}, ptr {spare}")

    def _reversed(self, vector: str) -> str:
        return self.vectors.shuffle(vector, "poison", reversed(range(LANES)))


def is_consecutive(index: Node) -> bool:
    """Whether an index is data that count up along the innermost loop, as in whole rows."""
    values = data_behind(index)
    if values is None or not index.domain:
        return False
    if index.op == "load":
        offset, domain, strides = index.detail
        values = as_strided(values[offset:], domain, np.multiply(strides, values.strides[0]))
    return all((np.diff(part) == 1).all() for part in (values[..., :2], values))


def has_long_runs(index: Node) -> bool:
    """Whether an index is sorted data, with one value throughout most vectors."""
    if index.op != "column":
        return False
    steps = np.diff(column_values(index))
    return bool(2 * LANES * np.count_nonzero(steps) < len(steps) and (steps >= 0).all())


def store_scalar(scalars: Scalars, address: str, value: str, combine: str | None) -> None:
    if combine:
        value = scalars.compute(combine, scalars.code.let(f"load double, ptr {address}"), value)
    scalars.code.do(f"store double {value}, ptr {address}")
