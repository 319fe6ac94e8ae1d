"""One loop nest: its loads, its arithmetic, and the reductions and stores that it ends in."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import numpy as np

from ..ir.grouping import GroupedLoop, invariants
from ..ir.memory import IDENTITIES, LANES
from ..ir.nodes import Node, data_times
from ..ir.schedule import LoopNest, combiner, in_order
from . import totals
from .access import Access, has_long_runs, is_consecutive, store_scalar
from .columns import Columns
from .instructions import Scalars, Vectors
from .loop_panels import OuterLoop, even_cuts

_COSTS = {"div": 4, "sqrt": 6, "gather": 8, "running": 9, "function": 50, "rarely": 50}
_LONG_BODY = 2000  # with more nodes, one block would take LLVM far longer than several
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
        self.nodes = in_order(self.sinks, kept)
        emitted.update(self.nodes)
        size = math.prod(self.domain[:-1]) * (self.length + -self.length % LANES)
        self.to_keep = {node: self.code.reserve(size) for node in self._costly(users, emitted)}
        self.columns = self._columns()
        self.carried: dict[Node, totals.State] = {}
        passes = self.domain[0] if self.domain[1:] else self.length // LANES
        self.outer = OuterLoop(scalars, self.nodes, math.prod(self.domain), even_cuts(passes))

    def emit(self) -> None:
        code, vectors = self.code, Vectors(self.scalars)
        whole = [sink for sink in self.sinks if sink.op == "reduce"]
        by_row = [sink for sink in self.sinks if _totals_a_row(sink)]
        running = [node for node in self.nodes if node.op == "running" and node not in self.kept]
        self.carried = {node: totals.start(vectors, combiner(node)) for node in whole}
        with ExitStack() as loops:
            counters = [
                loops.enter_context((code if axis else self.outer).counting(n, 1, self.carried))
                for axis, n in enumerate(self.domain[:-1])
            ]
            self.carried |= {n: totals.start(vectors, combiner(n)) for n in by_row + running}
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
        loop = self.code if counters else self.outer
        with loop.counting(self.length - apart, LANES, self.carried) as counter:
            self._pass([*counters, counter], masked=tail > apart)
        if apart:
            self._pass([*counters, str(self.length - apart)], masked=True)

    def _costly(self, users: Mapping[Node, list[Node]], emitted: set[Node]) -> list[Node]:
        costs: dict[Node, int] = {}
        for node in self.nodes:
            inherited = sum(costs.get(arg, 0) for arg in node.args)
            is_read = node in self.kept or (node.op == "gather" and is_consecutive(node.args[-1]))
            costs[node] = 1 if is_read else min(_COSTS.get(node.op, 1) + inherited, 99)
        return [
            node
            for node, cost in costs.items()
            if node.domain and cost > _WORTH_KEEPING and not emitted.issuperset(users[node])
        ]

    def _columns(self, is_wanted: Callable[[Node], bool] = bool) -> Columns:
        values, indices = dict[Node, None](), dict[Node, None]()
        for node in self.nodes:
            for rank, arg in enumerate(() if node in self.kept else node.args, 1):
                if arg.op == "column" and is_wanted(arg):
                    is_index = node.op in ("gather", "scatter") and rank == len(node.args)
                    (indices if is_index else values)[arg] = None
        return Columns(self.code, list(values), indices)

    def _pass(self, counters: list[str], masked: bool) -> None:
        vectors = Vectors(self.scalars, self.columns.values)
        access = Access(vectors, counters, self.length, masked)
        self.columns.enter(access)
        is_short = math.prod(self.domain) < _WORTH_A_TAIL
        products = self._summed_products() if masked and is_short else {}
        for node in self.nodes:
            if len(self.nodes) > _LONG_BODY:
                self.code.end_long_block()
            if node in products:
                continue
            if node.op == "reduce" and node.args[0] in products:
                data, other = map(vectors.value, products[node.args[0]])
                product = vectors.compute("mul", data, access.within(other, "zeroinitializer"))
                self.carried[node] = totals.update(vectors, "add", self.carried[node], product)
            elif node in self.kept:
                vectors.values[node] = access.load_vector(self._place(access, self.kept[node]))
            elif node.domain:
                self._compute(access, node)
            else:
                self._sink(access, node)
            if node in self.to_keep:
                access.store_vector(self._place(access, self.to_keep[node]), vectors.value(node))

    def _summed_products(self) -> dict[Node, tuple[Node, Node]]:
        """The products that are only summed, each as finite data and another factor.

        Many share that factor, so masking it leaves one fused multiply-add for each.
        """
        uses = Counter([*self.to_keep, *[arg for node in self.nodes for arg in node.args]])
        sums = [sink for sink in self.sinks if sink.op == "reduce" and sink.detail == "add"]
        terms = [sink.args[0] for sink in sums if sink.args[0] not in self.kept]
        return {x: pair for x in terms if uses[x] == 1 and (pair := data_times(x))}

    def _compute(self, access: Access, node: Node) -> None:
        vectors = access.vectors
        if node.op == "load":
            vectors.values[node] = access.load(node.args[0], node.detail)
        elif node.op == "gather":
            base = self.code.address(node.args[0], node.detail)
            indices = self._indices(access, node)
            if is_consecutive(node.args[-1]):
                vectors.values[node] = access.load_vector(self.code.offset(base, indices[0]))
            else:
                vectors.values[node] = access.gather(base, indices)
        elif node.op == "running":
            running = totals.running_in_order if node.args[1].detail else totals.running
            self.carried[node], vectors.values[node] = running(
                vectors, node.detail, self.carried[node], vectors.value(node.args[0])
            )
        elif node.op != "column":
            vectors.emit(node)

    def _sink(self, access: Access, sink: Node) -> None:
        vectors, combine = access.vectors, combiner(sink)
        value = vectors.value(sink.args[0 if sink.op == "reduce" else 1])
        if sink in self.carried:
            value = access.within(value, vectors.constant(IDENTITIES[combine]))
            self.carried[sink] = totals.update(vectors, combine, self.carried[sink], value)
        elif sink.op == "scatter":
            base, indices = self.code.address(sink), self._indices(access, sink)
            # A load of a vector that overlaps one just stored would stall.
            if is_consecutive(sink.args[-1]) and self._is_only_writer(sink):
                access.update_vector(self.code.offset(base, indices[0]), value, combine)
            elif combine == "add" and not access.mask and has_long_runs(sink.args[-1]):
                access.add_to_runs(base, indices, value)
            else:
                access.scatter(base, indices, value, combine)
        elif sink.detail.overrun:
            access.store_vector(access.address(sink, sink.detail.window), value)
        else:
            access.store(sink, sink.detail.window, value, combine)

    def _is_only_writer(self, sink: Node) -> bool:
        return sum(n.op == "scatter" and n.args[0] is sink.args[0] for n in self.nodes) == 1

    def _indices(self, access: Access, node: Node) -> list[str]:
        index = node.args[-1]
        known = index.op == "column"
        return self._holder(index).indices(index, access.lanes) if known else access.indices(index)

    def _holder(self, column: Node) -> Columns:
        return self.columns

    def _place(self, access: Access, start: int) -> str:
        extents = (*self.domain[:-1], self.length + -self.length % LANES)
        strides = tuple(math.prod(extents[axis + 1 :]) for axis in range(len(extents)))
        return access.at(self.code.offset("%frame", start), strides)


class GroupedLoopEmitter(LoopNestEmitter):
    """The writer of a loop whose rows are grouped. Its lengths are data, and it keeps nothing."""

    def __init__(self, scalars: Scalars, loop: GroupedLoop) -> None:
        self.code, self.scalars, self.loop, self.kept = scalars.code, scalars, loop, {}
        self.nodes = in_order(list(loop.sinks))
        self.invariant = invariants(self.nodes, loop.group_columns)
        self.columns = self._columns(lambda node: node not in self.invariant)
        self.group_columns = self._columns(lambda node: node in self.invariant)

    def emit(self) -> None:
        code, bounds = self.code, self.loop.bounds
        vectors = Vectors(self.scalars, lambda node: self._holder(node).values(node))
        reductions = [node for node in self.nodes if node.op == "reduce"]
        by_group = [n for n in self.nodes if n.op == "scatter" and n in self.invariant]
        self.carried = {node: totals.start(vectors, combiner(node)) for node in reductions}
        table = code.embed(np.append(len(bounds) - 1, bounds))
        cuts = np.searchsorted(bounds, even_cuts(bounds[-1]))
        outer = OuterLoop(self.scalars, self.nodes, int(bounds[-1]), cuts)
        with outer.counting(code.let(f"load i64, ptr {table}"), 1, self.carried) as number:
            place = code.offset(table, number)
            start, end = (code.let(f"load i64, ptr {code.offset(place, i)}") for i in (1, 2))
            groups = Access(vectors, [code.let(f"mul i64 {number}, {LANES}")], LANES, masked=False)
            self.group_columns.enter(groups)
            for node in self.nodes:
                if node.domain and node in self.invariant:
                    self._compute(groups, node)
            self.carried |= {node: totals.start(vectors, "add") for node in by_group}
            with code.counting(code.let(f"sub i64 {end}, {start}"), LANES, self.carried) as row:
                self._rows(Access(vectors, [code.let(f"add i64 {start}, {row}")], LANES, False))
            for sink in by_group:
                (value,) = self.carried.pop(sink)
                groups.scatter(code.address(sink), self._indices(groups, sink), value, "add")
        for sink in reductions:
            value = totals.finish(vectors, sink.detail, self.carried[sink])
            self.scalars.values[self.loop.sinks[sink]] = value

    def _rows(self, access: Access) -> None:
        self.columns.enter(access)
        for node in self.nodes:
            if not node.domain:
                self._sink(access, node)
            elif node not in self.invariant:
                self._compute(access, node)

    def _holder(self, column: Node) -> Columns:
        return self.group_columns if column in self.invariant else self.columns


def _totals_a_row(sink: Node) -> bool:
    return sink.op == "store" and bool(sink.detail.combine) and not sink.detail.window.strides[-1]
