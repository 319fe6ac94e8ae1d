"""One loop nest: its loads, its arithmetic, and the reductions and stores that it ends in."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack

from . import totals
from .access import Access, store_scalar
from .columns import Columns
from .instructions import Scalars, Vectors
from .memory import IDENTITIES, LANES
from .nodes import Node
from .schedule import LoopNest

_COSTS = {"div": 4, "sqrt": 6, "gather": 8, "running": 9, "function": 50, "rarely": 50}
_WORTH_KEEPING = 8  # a costlier value is stored for later sweeps, a cheaper one computed again
_WORTH_A_TAIL = 500  # with this many elements, the last pass gets code of its own and the only mask


class LoopNestEmitter:
    """The writer of one loop nest.

    ``kept`` maps the nodes that earlier sweeps stored to their place in the frame.
    """

    def __init__(
        self,
        scalars: Scalars,
        sweep: LoopNest,
        kept: dict[Node, int],
        users: Mapping[Node, list[Node]],
        emitted: set[Node],
    ) -> None:
        self.code, self.scalars, self.kept = scalars.code, scalars, kept
        self.domain, self.sinks, self.length = sweep.domain, sweep.sinks, sweep.domain[-1]
        self.nodes = self._in_order()
        emitted.update(self.nodes)
        size = math.prod(self.domain[:-1]) * (self.length + -self.length % LANES)
        self.to_keep = {node: self.code.reserve(size) for node in self._costly(users, emitted)}
        self.columns = self._columns()
        self.carried: dict[Node, totals.State] = {}

    def emit(self) -> None:
        code, vectors = self.code, Vectors(self.scalars)
        whole = [sink for sink in self.sinks if sink.op == "reduce"]
        by_row = [sink for sink in self.sinks if _totals_a_row(sink)]
        running = [node for node in self.nodes if node.op == "running" and node not in self.kept]
        self.carried = {node: totals.start(vectors, _combiner(node)) for node in whole}
        with ExitStack() as outer:
            counters = [
                outer.enter_context(code.counting(extent, 1, self.carried))
                for extent in self.domain[:-1]
            ]
            self.carried |= {n: totals.start(vectors, _combiner(n)) for n in by_row + running}
            self._row(counters)
            row = Access(vectors, [*counters, "0"], self.length, masked=False)
            for sink in by_row:
                window, combine, _ = sink.detail
                value = totals.finish(vectors, combine, self.carried[sink])
                store_scalar(self.scalars, row.address(sink, window), value, combine)
        for sink in whole:
            self.scalars.values[sink] = totals.finish(vectors, sink.detail, self.carried[sink])
        self.kept |= self.to_keep

    def _row(self, counters: list[str]) -> None:
        tail = self.length % LANES
        apart = tail if math.prod(self.domain) >= _WORTH_A_TAIL else 0
        if self.length <= LANES:
            return self._pass([*counters, "0"], masked=tail > 0)
        with self.code.counting(self.length - apart, LANES, self.carried) as counter:
            self._pass([*counters, counter], masked=tail > apart)
        if apart:
            self._pass([*counters, str(self.length - apart)], masked=True)

    def _in_order(self) -> list[Node]:
        """A sweep's nodes, with each sink straight after what it needs.

        That keeps few values waiting in registers.
        """
        ordered: dict[Node, None] = {}
        pending = [(sink, False) for sink in reversed(self.sinks)]
        while pending:
            node, ready = pending.pop()
            if ready or node in self.kept:
                ordered[node] = None
            elif node not in ordered:
                pending.append((node, True))
                pending += [(arg, False) for arg in reversed(node.args) if arg.domain]
        return list(ordered)

    def _costly(self, users: Mapping[Node, list[Node]], emitted: set[Node]) -> list[Node]:
        costs: dict[Node, int] = {}
        for node in self.nodes:
            inherited = sum(costs.get(arg, 0) for arg in node.args)
            costs[node] = 1 if node in self.kept else min(_COSTS.get(node.op, 1) + inherited, 99)
        return [
            node
            for node, cost in costs.items()
            if node.domain and cost > _WORTH_KEEPING and not emitted.issuperset(users[node])
        ]

    def _columns(self) -> Columns:
        values, indices = dict[Node, None](), dict[Node, None]()
        for node in self.nodes:
            for rank, arg in enumerate(() if node in self.kept else node.args, 1):
                if arg.op == "column":
                    is_index = node.op in ("gather", "scatter") and rank == len(node.args)
                    (indices if is_index else values)[arg] = None
        return Columns(self.code, list(values), indices)

    def _pass(self, counters: list[str], masked: bool) -> None:
        vectors = Vectors(self.scalars, self.columns.values)
        access = Access(vectors, counters, self.length, masked)
        self.columns.enter(access)
        for node in self.nodes:
            if node in self.kept:
                vectors.values[node] = access.load_vector(self._place(access, self.kept[node]))
            elif node.domain:
                self._compute(access, node)
            else:
                self._sink(access, node)
            if node in self.to_keep:
                access.store_vector(self._place(access, self.to_keep[node]), vectors.value(node))

    def _compute(self, access: Access, node: Node) -> None:
        vectors = access.vectors
        if node.op == "load":
            vectors.values[node] = access.load(node.args[0], node.detail)
        elif node.op == "gather":
            base = self.code.address(node.args[0], node.detail)
            vectors.values[node] = access.gather(base, self._indices(access, node))
        elif node.op == "running":
            running = totals.running_in_order if node.args[1].detail else totals.running
            self.carried[node], vectors.values[node] = running(
                vectors, node.detail, self.carried[node], vectors.value(node.args[0])
            )
        elif node.op != "column":
            vectors.emit(node)

    def _sink(self, access: Access, sink: Node) -> None:
        vectors, combine = access.vectors, _combiner(sink)
        value = vectors.value(sink.args[0 if sink.op == "reduce" else 1])
        if sink in self.carried:
            value = access.within(value, vectors.constant(IDENTITIES[combine]))
            self.carried[sink] = totals.update(vectors, combine, self.carried[sink], value)
        elif sink.op == "scatter":
            access.scatter(self.code.address(sink), self._indices(access, sink), value, combine)
        elif sink.detail.overrun:
            access.store_vector(access.address(sink, sink.detail.window), value)
        else:
            access.store(sink, sink.detail.window, value, combine)

    def _indices(self, access: Access, node: Node) -> list[str]:
        index = node.args[-1]
        known = index.op == "column"
        return self.columns.indices(index, access.lanes) if known else access.indices(index)

    def _place(self, access: Access, start: int) -> str:
        extents = (*self.domain[:-1], self.length + -self.length % LANES)
        strides = tuple(math.prod(extents[axis + 1 :]) for axis in range(len(extents)))
        return access.at(self.code.offset("%frame", start), strides)


def _combiner(node: Node) -> str:
    return node.detail if node.op in ("reduce", "running") else node.detail.combine


def _totals_a_row(sink: Node) -> bool:
    return sink.op == "store" and bool(sink.detail.combine) and not sink.detail.window.strides[-1]
