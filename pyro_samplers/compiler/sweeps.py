"""One loop nest: its loads, its arithmetic, and the reductions and stores that it ends in."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np

from .assembly import SCALAR, VECTOR
from .instructions import Scalars, Vectors
from .memory import LANES, Window
from .nodes import Node, column_values
from .schedule import Sweep

IDENTITIES = {"add": 0.0, "mul": 1.0, "max": -math.inf, "min": math.inf}
_COSTS = {"div": 4, "sqrt": 6, "gather": 8, "function": 50}
_WORTH_KEEPING = 8  # a costlier value is stored for later sweeps, a cheaper one computed again
_INDICES = f"<{LANES} x i64>"


class SweepEmitter:
    """``kept`` maps the nodes that earlier sweeps stored to their place in the frame."""

    def __init__(
        self,
        scalars: Scalars,
        sweep: Sweep,
        kept: dict[Node, int],
        users: Mapping[Node, list[Node]],
        emitted: set[Node],
    ) -> None:
        self.code, self.scalars, self.vectors = scalars.code, scalars, Vectors(scalars)
        self.domain, self.sinks, self.kept = sweep.domain, sweep.sinks, kept
        self.length = self.domain[-1]
        self.nodes = self._needed()
        emitted.update(self.nodes, self.sinks)
        self.to_keep = self._worth_keeping(users, emitted)
        self.counters: list[str] = []
        self.mask: str | None = None

    def emit(self) -> None:
        code = self.code
        sums = {sink: code.name() for sink in self.sinks if self._combines_lanes(sink)}
        with ExitStack() as outer:
            for extent in self.domain[:-1]:
                self.counters.append(outer.enter_context(code.counting(extent))[0])
            with ExitStack() as inner:
                partial = {sink: self._identity(sink) for sink in sums}
                if self.length <= LANES:
                    self.counters.append("0")
                else:
                    counter, before, latch = inner.enter_context(code.counting(self.length, LANES))
                    self.counters.append(counter)
                    for sink, name in sums.items():
                        sources = f"[{partial[sink]}, {before}], [{name}, {latch}]"
                        partial[sink] = code.let(f"phi {VECTOR} {sources}")
                self._body()
                for sink, name in sums.items():
                    value = self.vectors.value(sink.args[-1])
                    combined = self.vectors.compute(_combiner(sink), partial[sink], value)
                    mask = f"{self.vectors.boolean} {self._mask()}"
                    code.do(
                        f"{name} = select {mask}, {VECTOR} {combined}, {VECTOR} {partial[sink]}"
                    )
            for sink, name in sums.items():
                self._finish(sink, name)

    def _needed(self) -> list[Node]:
        found: set[Node] = set()
        pending = [arg for sink in self.sinks for arg in sink.args]
        while pending:
            node = pending.pop()
            if node.domain and node not in found:
                found.add(node)
                pending += () if node in self.kept else node.args
        return sorted(found, key=lambda node: node.order)

    def _worth_keeping(self, users: Mapping[Node, list[Node]], emitted: set[Node]) -> set[Node]:
        costs: dict[Node, int] = {}
        chosen = set()
        for node in self.nodes:
            inherited = sum(costs.get(arg, 0) for arg in node.args)
            costs[node] = 1 if node in self.kept else min(_COSTS.get(node.op, 1) + inherited, 99)
            if costs[node] > _WORTH_KEEPING and not emitted.issuperset(users[node]):
                chosen.add(node)
        return chosen

    def _body(self) -> None:
        vectors = self.vectors
        if self.length % LANES:
            indices = self._lane_indices(1, self.counters[-1])
            self.mask = self.code.let(f"icmp ult {_INDICES} {indices}, splat (i64 {self.length})")
        columns = self._interleave([node for node in self.nodes if node.op == "column"])
        for node in self.nodes:
            if node in self.kept:
                vectors.values[node] = self._load_vector(self._kept_address(node))
            elif node.op == "column":
                vectors.values[node] = self._load_vector(columns[node])
            elif node.op == "load":
                vectors.values[node] = self._load(node.args[0], node.detail)
            elif node.op == "gather":
                base = self.code.address(node.args[0])
                vectors.values[node] = self._gather(base, vectors.index(node.args[1]))
            else:
                vectors.emit(node)
            if node in self.to_keep:
                self.kept[node] = self.code.reserve(math.prod(self._padded_domain()))
                self._store_vector(self._kept_address(node), vectors.value(node), masked=False)
        for sink in self.sinks:
            if not self._combines_lanes(sink):
                self._store(sink)

    def _interleave(self, columns: list[Node]) -> dict[Node, str]:
        """Lay the data out in the order of reading, so that they come from memory as one stream."""
        if not columns:
            return {}
        data = np.zeros((len(columns), self._padded_domain()[-1]))
        for row, node in zip(data, columns, strict=True):
            row[: self.length] = column_values(node)
            row[self.length :] = row[0]
        base = self.code.embed(data.reshape(len(columns), -1, LANES).swapaxes(0, 1))
        block = self._at(base, (len(columns),))
        return {node: self.code.offset(block, i * LANES) for i, node in enumerate(columns)}

    def _padded_domain(self) -> tuple[int, ...]:
        return (*self.domain[:-1], self.length + -self.length % LANES)

    def _kept_address(self, node: Node) -> str:
        extents = self._padded_domain()
        strides = tuple(math.prod(extents[axis + 1 :]) for axis in range(len(extents)))
        return self._at(self.code.offset("%frame", self.kept[node]), strides)

    def _at(self, base: str, strides: tuple[int, ...]) -> str:
        for counter, stride in zip(self.counters, strides, strict=True):
            if stride and counter != "0":
                step = counter if stride == 1 else self.code.let(f"mul i64 {counter}, {stride}")
                base = self.code.offset(base, step)
        return base

    def _window_address(self, memory: Node, window: Window) -> str:
        return self._at(self.code.address(memory, window.offset), window.strides)

    def _lane_indices(self, stride: int, start: str = "0") -> str:
        steps = "<" + ", ".join(f"i64 {lane * stride}" for lane in range(LANES)) + ">"
        if start == "0":
            return steps
        return self.code.let(f"add {_INDICES} {self.vectors.spread(start, 'i64')}, {steps}")

    def _mask(self) -> str:
        return self.mask or "splat (i1 true)"

    def _load_vector(self, address: str) -> str:
        return self.code.let(f"load {VECTOR}, ptr {address}, align 8")

    def _load(self, memory: Node, window: Window) -> str:
        address, stride = self._window_address(memory, window), window.strides[-1]
        if stride == 0:
            return self.vectors.spread(self.code.let(f"load double, ptr {address}"))
        if stride == 1:
            return self._load_vector(address)
        return self._gather(address, self._lane_indices(stride))

    def _gather(self, base: str, indices: str) -> str:
        result, indices = "poison", self._within(indices, spare=0)
        for lane in range(min(LANES, self.length)):
            address = self.code.offset(base, self.vectors.lane(indices, lane, _INDICES))
            value = self.code.let(f"load double, ptr {address}")
            result = self.code.let(f"insertelement {VECTOR} {result}, double {value}, i32 {lane}")
        return self.code.let(f"freeze {VECTOR} {result}")

    def _within(self, indices: str, spare: int) -> str:
        """Point the lanes past the end at a harmless place."""
        if self.mask is None or self.length < LANES:
            return indices
        choices = f"{_INDICES} {indices}, {_INDICES} splat (i64 {spare})"
        return self.code.let(f"select {self.vectors.boolean} {self.mask}, {choices}")

    def _store_vector(self, address: str, value: str, masked: bool) -> None:
        if masked and self.mask:
            self.code.intrinsic(
                f"masked.store.{self.vectors.suffix}.p0",
                "void",
                *[(VECTOR, value), ("ptr", address), ("i32", "8")],
                (self.vectors.boolean, self.mask),
            )
        else:
            self.code.do(f"store {VECTOR} {value}, ptr {address}, align 8")

    def _store(self, sink: Node) -> None:
        window, combine, overrun = sink.detail
        value = self.vectors.value(sink.args[1])
        if sink.op == "scatter":
            indices = self.vectors.index(sink.args[2])
            return self._scatter(self.code.address(sink), indices, value, combine)
        address = self._window_address(sink, window)
        if window.strides[-1] != 1:
            return self._scatter(address, self._lane_indices(window.strides[-1]), value, combine)
        if combine:
            value = self.vectors.compute(combine, self._load_vector(address), value)
        self._store_vector(address, value, masked=not overrun)

    def _scatter(self, base: str, indices: str, value: str, combine: str | None) -> None:
        """Lane by lane, since indices may repeat. Lanes past the end write to a spare slot."""
        code, vectors = self.code, self.vectors
        spare = code.offset("%frame", code.reserve(1))
        for lane in range(min(LANES, self.length)):
            address = code.offset(base, vectors.lane(indices, lane, _INDICES))
            if self.mask and lane >= self.length % LANES:
                active = vectors.lane(self.mask, lane, vectors.boolean)
                address = code.let(f"select i1 {active}, ptr {address}, ptr {spare}")
            store_scalar(self.scalars, address, vectors.lane(value, lane), combine)

    def _combines_lanes(self, sink: Node) -> bool:
        if sink.op == "store":
            return sink.detail.combine is not None and sink.detail.window.strides[-1] == 0
        return sink.op == "reduce"

    def _identity(self, sink: Node) -> str:
        return self.vectors.constant(IDENTITIES[_combiner(sink)])

    def _finish(self, sink: Node, lanes: str) -> None:
        combine = _combiner(sink)
        if combine in ("add", "mul"):
            name, start = f"f{combine}", [(SCALAR, self.scalars.constant(IDENTITIES[combine]))]
        else:
            name, start = f"f{combine}imum", []
        name = f"vector.reduce.{name}.{self.vectors.suffix}"
        value = self.code.intrinsic(name, SCALAR, *start, (VECTOR, lanes))
        if sink.op == "reduce":
            self.scalars.values[sink] = value
        else:
            store_scalar(
                self.scalars, self._window_address(sink, sink.detail.window), value, combine
            )


def _combiner(sink: Node) -> str:
    return sink.detail if sink.op == "reduce" else sink.detail.combine


def store_scalar(scalars: Scalars, address: str, value: str, combine: str | None) -> None:
    if combine:
        value = scalars.compute(combine, scalars.code.let(f"load double, ptr {address}"), value)
    scalars.code.do(f"store double {value}, ptr {address}")
