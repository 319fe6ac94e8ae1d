"""Finds the decisions of a tape that can tie, and the operations that feed them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .tape import Data, Entry, Loop, NeverTies, Operation, View
from .ties import Operand, gives_continuous, is_product, rounds

# Only these carry a tie on from a value with a continuous part, as in ``(0 * x + 0.1) * 3``.
_ARITHMETIC = {
    *"add sub rsub mul div neg abs clamp clamp_min clamp_max relu maximum minimum where".split(),
    *"clone _to_copy copy fill masked_fill cat stack index index_select gather amax amin".split(),
}
# These give elements of their first operand, up to sign, which cancel as in ``x - x.max()``.
_SELECTIONS = {
    *"amax amin aminmax max min sort topk kthvalue neg abs relu".split(),
    *"maximum minimum where clamp clamp_min clamp_max".split(),
    *"index index_select gather clone flip roll repeat".split(),
}
_CANCELLING = {"add", "sub", "rsub", "div"}


class Decisions:
    """The operations of a tape, by their ids, that need torch's own arithmetic.

    Attributes:
        dtypes: For each decision that can tie, the dtype that torch makes it in.
        feeders: The operations whose results such a decision reads, however indirectly.
        in_float64: The operations that need none of torch's rounding. One on two values with the
            same continuous origin ties if nothing is fused into it. A rounding of a continuous
            value must give a later decision the same whole number as it gives all else.
        storages: The storages that those write or read.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.dtypes: dict[int, torch.dtype] = {}
        self.feeders: set[int] = set()
        self.in_float64: set[int] = set()
        self.storages: set[int] = set()
        self._continuous: set[int] = set()
        self._partly_continuous: set[int] = set()
        self._origins: dict[int, int] = {}  # of the storages that hold another's elements
        self._sources: dict[int, list[View]] = {}  # of the operations that can carry a tie on
        self._classify(entries)
        if self.dtypes:
            self._trace_back(entries)

    def _classify(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if isinstance(entry, NeverTies):
                self._continuous.add(entry.storage)
                self._partly_continuous.add(entry.storage)
            elif isinstance(entry, Loop):
                self._classify_loop(entry)
            elif isinstance(entry, Operation):
                self._classify_operation(entry)

    def _classify_operation(self, entry: Operation) -> None:
        outputs = [output for output in entry.outputs if output]
        if not entry.minds_ties:
            self._continuous.difference_update(output.storage for output in outputs)
            return
        tensors = list(_tensors(entry.args))
        floats = [x for x in tensors if dtype_of(x).is_floating_point]
        views = [x for x in floats if isinstance(x, View)]
        sources = [x for x in views if x.storage not in self._continuous]
        does_round = rounds(entry.name, dict(entry.keywords))
        has_floats = floats or any(isinstance(arg, float) for arg in entry.args)
        decides = does_round or not all(x.dtype.is_floating_point for x in outputs)
        is_status = "linalg" in entry.name
        if decides and has_floats and not is_status and len(sources) == len(views):
            self.dtypes[id(entry)] = _common_dtype(entry.args)
        is_partly = not does_round and any(x.storage in self._partly_continuous for x in views)
        if is_partly:
            self._partly_continuous.update(output.storage for output in outputs)
        if id(entry) in self.dtypes or not is_partly or entry.name in _ARITHMETIC:
            self._sources[id(entry)] = sources
        operands = [
            Operand(x.storage in self._continuous)
            if isinstance(x, View)
            else Operand(False, x.values)
            for x in (tensors if is_product(entry.name) else floats)
        ]
        stays = not decides and gives_continuous(entry.name, operands, entry.args)
        origins = [self._origins.get(x.storage, x.storage) for x in views]
        if entry.name in _SELECTIONS and origins:
            self._origins[outputs[0].storage] = origins[0]
        cancels = entry.name in _CANCELLING and is_partly and len(set(origins)) < len(origins)
        if cancels or (does_round and len(sources) < len(views)):
            self.in_float64.add(id(entry))
            self._sources[id(entry)], stays = [], False
        for output in outputs:
            if not stays:
                self._continuous.discard(output.storage)
            elif math.prod(output.shape) == output.storage_size:
                self._continuous.add(output.storage)

    def _classify_loop(self, loop: Loop) -> None:
        partly, known = self._partly_continuous, -1
        while known < len(partly):  # one pass feeds the next
            known = len(partly)
            for sources, results in _handovers(loop):
                if any(x.storage in partly for x in sources):
                    partly.update(x.storage for x in results)
            self._classify(loop.body)

    def _trace_back(self, entries: Sequence[Entry]) -> None:
        for entry in reversed(entries):
            if isinstance(entry, Loop):
                self._trace_back_loop(entry)
            elif isinstance(entry, Operation) and id(entry) in self._sources:
                if any(output and output.storage in self.storages for output in entry.outputs):
                    self.feeders.add(id(entry))
                if id(entry) in self.feeders or id(entry) in self.dtypes:
                    self.storages.update(x.storage for x in self._sources[id(entry)])

    def _trace_back_loop(self, loop: Loop) -> None:
        known = -1
        while known < len(self.storages):
            known = len(self.storages)
            for sources, results in _handovers(loop):
                if any(self.is_carried_exactly(x) for x in results):
                    self.storages.update(x.storage for x in (*sources, *results))
            self._trace_back(loop.body)

    def is_carried_exactly(self, view: View) -> bool:
        """Whether a loop is to keep just the exact copy of a leaf of its carry or its rows."""
        return view.storage in self.storages and view.storage not in self._partly_continuous


def dtype_of(tensor: View | Data) -> torch.dtype:
    return tensor.dtype if isinstance(tensor, View) else getattr(torch, np.dtype(tensor.dtype).name)


def _handovers(loop: Loop) -> Iterator[tuple[list[View], list[View]]]:
    """The varying values that go into each leaf of the carry and of the rows, and its views."""
    for initial, carried, updated, final in zip(
        loop.initial, loop.carried, loop.updated, loop.final, strict=True
    ):
        yield [x for x in (initial, updated) if isinstance(x, View)], [carried, final]
    for row, rows in zip(loop.row, loop.rows, strict=True):
        yield [row] if isinstance(row, View) else [], [rows]


def _common_dtype(args: Sequence[Any]) -> torch.dtype:
    """What torch promotes the first two operands to."""
    operands = [
        torch.empty((0,) if x.shape else (), dtype=dtype_of(x)) if isinstance(x, View | Data) else x
        for x in args[:2]
        if isinstance(x, View | Data | float)
    ]
    return torch.result_type(operands[0], operands[-1]) if operands else torch.float64


def _tensors(args: Sequence[Any]) -> Iterator[View | Data]:
    for arg in args:
        if isinstance(arg, View | Data):
            yield arg
        elif isinstance(arg, tuple):
            yield from _tensors(arg)
