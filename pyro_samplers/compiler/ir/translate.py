"""Replay a tape on symbolic arrays, which gives the expression graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ..collector import collector_paused
from ..operators import RULES, Effects
from ..progress import report
from ..trace.decisions import Decisions, dtype_of
from ..trace.tape import Call, Data, Entry, Loop, NotCompilable, Operation, Tape, View
from ..trace.ties import rounds
from . import memory
from .arrays import Array, Shape, elementwise
from .exact import exact_rule, rounded
from .nodes import ZERO, Node, apply, number, truth, where
from .storage import Storage

MAX_NODES = 400_000

_MAY_YIELD_FRACTIONS = {*"_to_copy copy fill masked_fill scatter constant_pad_nd pow".split()}


class Graph(NamedTuple):
    """A function's expression graph, and the buffer that holds its inputs and outputs."""

    interface: Node
    roots: list[Node]


class Body(NamedTuple):
    """The inside of a loop node, whose buffer holds the carry and then each leaf's rows."""

    roots: list[Node]
    updated: Node  # a buffer with the next carry and then one row
    finished: Node
    carry_size: int
    rows: list[tuple[int, int, int]]  # for each leaf: its size, and its offsets in the two buffers


@collector_paused()
def translate(tape: Tape) -> Graph:
    input_offsets, output_offsets, size = _layout_of(tape.inputs, tape.outputs)
    interface = memory.allocate(size, depth=0)
    translator = _Translator(Decisions(tape.entries))
    translator.bind_regions(tape.inputs, interface, input_offsets)
    translator.run(tape.entries)
    written = _store_all(translator.resolve(tape.outputs), interface, output_offsets)
    return Graph(interface, [written, *translator.effects.checks])


def interface_layout(
    inputs: Sequence[Shape], outputs: Sequence[Shape]
) -> tuple[list[int], list[int], int]:
    """The offsets of a function's inputs and of its outputs in one buffer, and that one's size."""
    offsets, end = memory.pack(map(math.prod, (*inputs, *outputs)))
    return offsets[: len(inputs)], offsets[len(inputs) :], end + -end % memory.LANES


def _layout_of(*sides: Sequence[View | Data]) -> tuple[list[int], list[int], int]:
    return interface_layout(*[[tensor.shape for tensor in side] for side in sides])


class _Translator:
    def __init__(self, decisions: Decisions) -> None:
        self.decisions = decisions
        self.storages: dict[int, Storage] = {}
        self.exact: dict[int, Storage] = {}  # the second copies of those that feed decisions
        self.data: dict[tuple[bytes, str], Storage] = {}
        self.effects = Effects(depth=0, checks=[])
        self.first_node = Node("mark").order

    def resolve(self, value: Any) -> Any:
        if isinstance(value, View):
            strides = _strides(value.shape, value.strides)
            if value.storage not in self.storages:
                self.storages[value.storage] = Storage(value.storage_size)
            storage = self.storages[value.storage]
            return Array(storage, value.offset, value.shape, strides, value.dtype is torch.bool)
        if isinstance(value, Data):
            if value[:2] not in self.data:
                values = np.frombuffer(value.content, value.dtype)
                values = values if values.dtype == np.float32 else np.asarray(values, np.float64)
                self.data[value[:2]] = Storage(len(values), values)
            is_mask = value.dtype in ("|b1", "|u1")
            return Array(self.data[value[:2]], 0, value.shape, value.strides, is_mask)
        return tuple(map(self.resolve, value)) if isinstance(value, tuple) else value

    def resolve_exactly(self, value: Any, dtype: torch.dtype) -> Any:
        """An operand as torch holds it for an operator that works in ``dtype``."""
        if not isinstance(value, View | Data):
            if isinstance(value, tuple):
                return tuple([self.resolve_exactly(item, dtype) for item in value])
            return rounded(value, dtype)
        array, own = self.resolve(value), dtype_of(value)
        if isinstance(value, View) and value.storage in self.exact:
            array = array._replace(storage=self.exact[value.storage])
        return rounded(rounded(array, own), dtype) if own.is_floating_point else array

    def bind_regions(self, views: Sequence[View], buffer: Node, offsets: Sequence[int]) -> None:
        for view, offset in zip(views, offsets, strict=True):
            self.storages[view.storage] = Storage(view.storage_size, (buffer, offset))

    def run(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            report("translating")
            if isinstance(entry, Operation):
                try:
                    self._operation(entry)
                except NotCompilable as error:
                    error.operator = entry.name
                    raise
            elif isinstance(entry, Call):
                self._call(entry)
            elif isinstance(entry, Loop):
                self._loop(entry)
            else:
                self.exact.pop(entry.storage, None)
            if Node("mark").order - self.first_node > MAX_NODES + len(entries):
                raise NotCompilable(f"it unrolls to more than {MAX_NODES:,} instructions")

    def _operation(self, entry: Operation) -> None:
        rule, has_effects = RULES[entry.name]
        if not has_effects and all(view is None or 0 in view.shape for view in entry.outputs):
            return
        if not any(view and view.dtype.is_floating_point for view in entry.outputs):
            _check_integers(entry)
        results = self._apply(entry, rule, self.resolve(entry.args))
        dtype = self.decisions.dtypes.get(id(entry))
        is_exact = dtype is not None or id(entry) in self.decisions.feeders
        exact = self._apply_exactly(entry, dtype) if is_exact else results
        for view, result, twin in zip(entry.outputs, results, exact, strict=True):
            if view is None or result is None:
                continue
            if not is_exact:
                self.exact.pop(view.storage, None)
            elif not view.dtype.is_floating_point:
                result = result if dtype is None else twin
            else:
                self._assign_exact(view, twin)
                if dtype is not None and rounds(entry.name, dict(entry.keywords)):
                    result = twin
            self._assign(view, result)

    def _apply(self, entry: Operation, rule: Callable[..., Any], args: Any) -> list[Any]:
        has_effects = RULES[entry.name][1]
        keywords = {key: self.resolve(value) for key, value in entry.keywords}
        if keywords.get("dtype") and not has_effects:  # torch casts before it reduces
            args = (_cast(args[0], keywords["dtype"], "copy"), *args[1:])
        args = (self.effects, *args) if has_effects else args
        try:
            results = rule(*args, **keywords)
            results = [results] if isinstance(results, Array) else results
            return [
                result and view and _cast(result, view.dtype, entry.name).expand(view.shape)
                for view, result in zip(entry.outputs, results, strict=True)
            ]
        except TypeError as error:  # the rule does not take these arguments
            raise NotCompilable(f"this form of {entry.name} has no native version") from error

    def _apply_exactly(self, entry: Operation, dtype: torch.dtype | None) -> list[Any]:
        dtype = dtype or next(view.dtype for view in entry.outputs if view)
        if id(entry) in self.decisions.in_float64:
            dtype = torch.float64
            args = tuple([rounded(arg, dtype) for arg in self.resolve(entry.args)])
        else:
            args = self.resolve_exactly(entry.args, dtype)
        results = self._apply(entry, exact_rule(entry.name, dtype), args)
        return [
            result and view and rounded(result, view.dtype)
            for view, result in zip(entry.outputs, results, strict=True)
        ]

    def _assign_exact(self, view: View, result: Array) -> None:
        array = self.resolve(view)
        storage = self.exact.setdefault(view.storage, array.storage.copy())
        array._replace(storage=storage).assign(result)

    def _assign(self, view: View, result: Array) -> None:
        if view.storage_size == 1 and view.shape == result.shape == ():
            self.storages[view.storage] = Storage(1, result.item())
        else:
            self.resolve(view).assign(result)

    def _call(self, entry: Call) -> None:
        input_offsets, output_offsets, size = _layout_of(entry.args, entry.outputs)
        buffer = memory.allocate(size, self.effects.depth)
        buffer = _store_all(self.resolve(entry.args), buffer, input_offsets)
        called = Node("linked", (buffer, *self.effects.last_guard()), entry.callee)
        self.bind_regions(entry.outputs, called, output_offsets)

    def _loop(self, loop: Loop) -> None:
        def passed_on(value: View | Data, to: View) -> Array:
            is_exact = self.decisions.is_carried_exactly(to)
            return self.resolve_exactly(value, to.dtype) if is_exact else self.resolve(value)

        changing: list[tuple[Any, ...]] = []
        for initial, carried, updated, final in zip(
            loop.initial, loop.carried, loop.updated, loop.final, strict=True
        ):
            if carried == updated:
                constant = passed_on(initial, carried)
                constant.region()  # once, rather than on every pass
                self.storages[carried.storage] = constant.clone().storage
            else:
                changing.append((initial, carried, updated, final))
        initials, carrieds, updateds, finals = ([item[i] for item in changing] for i in range(4))
        offsets, carry_size = memory.pack(view.storage_size for view in carrieds)
        carry_size += -carry_size % memory.LANES
        row_sizes = [math.prod(leaf.shape) for leaf in loop.row]
        row_offsets, end = memory.pack(row_sizes, carry_size)
        stacks, size = memory.pack((view.storage_size for view in loop.rows), carry_size)

        outer = self.effects
        buffer = memory.allocate(size, outer.depth)
        buffer = _store_all(map(passed_on, initials, carrieds), buffer, offsets)
        self.effects = inner = Effects(outer.depth + 1, [])
        self.bind_regions(carrieds, Node("join", (buffer,), depth=inner.depth), offsets)
        self.run(loop.body)
        updated_buffer = memory.allocate(end, inner.depth)
        results = map(passed_on, [*updateds, *loop.row], [*carrieds, *loop.rows])
        written = _store_all(results, updated_buffer, offsets + row_offsets)
        finished = ZERO if loop.finished is None else self.resolve(loop.finished).item()
        rows = list(zip(row_sizes, row_offsets, stacks, strict=True))
        body = Body([written, finished, *inner.checks], written, finished, carry_size, rows)
        self.effects = outer

        passes = number(self.resolve(loop.passes).item())
        buffer = Node("loop", (buffer, passes, *outer.last_guard()), body)
        self.bind_regions([*finals, *loop.rows], buffer, offsets + stacks)


def _check_integers(entry: Operation) -> None:
    """Refuse the constants with which arithmetic on integers would differ in doubles."""
    for arg in entry.args:
        if isinstance(arg, int) or (isinstance(arg, Data) and arg.dtype == "<i8"):
            whole = np.array([arg]) if isinstance(arg, int) else np.frombuffer(arg.content, "<i8")
            if any(float(n) != n for n in whole[(whole > 2**53) | (whole < -(2**53))].tolist()):
                raise NotCompilable("it computes with an integer that a double cannot hold")
    options = dict(entry.keywords)
    terms = entry.args if "reduce" in options else (options.get("alpha"), options.get("beta"))
    if any(isinstance(term, float) and term % 1 for term in terms):  # torch truncates it first
        raise NotCompilable(f"{entry.name} of integers with a fraction has no native version")


def _store_all(arrays: Iterable[Array], buffer: Node, offsets: Sequence[int]) -> Node:
    writes = [
        array.contiguous().storage.store_in(buffer, offset)
        for array, offset in zip(arrays, offsets, strict=True)
    ]
    return memory.join(buffer, writes)


@lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([stride * (size > 1) for size, stride in zip(shape, strides, strict=True)])


def _cast(result: Array, dtype: torch.dtype, name: str) -> Array:
    if dtype is torch.bool:
        return elementwise(truth, result)
    if dtype.is_floating_point or name not in _MAY_YIELD_FRACTIONS:
        return result
    if name == "pow":  # of integers, where torch makes 0 ** -1 zero
        result = elementwise(lambda x: where(abs(x) < math.inf, x, 0.0), result)
    return elementwise(lambda x: apply("trunc", x), result)
