"""What a tensor's storage holds, kept as expressions until something needs it in memory."""

from __future__ import annotations

import math
from collections.abc import Hashable
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

from . import memory
from .memory import MAX_SCALARS, Window
from .nodes import ZERO, Node, column, number

Region = tuple[Node, int]  # a buffer and an offset into it

_buffers: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


class Storage:
    """A tensor's storage, as disjoint pieces written over a base.

    The base is data, one scalar throughout, or a region of memory.

    Reading a window just as it was written returns the expression, which is what fuses loops.
    """

    def __init__(self, size: int, base: np.ndarray | Node | Region = ZERO) -> None:
        self.size, self.base = size, base
        self._elements: dict[Window, Node] = {}
        self._runs: dict[Window, Node] = {}
        self._settled: dict[Window, Node] = {}  # pieces that the base now holds too

    def copy(self) -> Storage:
        twin = Storage(self.size, self.base)
        twin._elements, twin._runs = dict(self._elements), dict(self._runs)
        twin._settled = self._settled
        return twin

    @property
    def pieces(self) -> dict[Window, Node]:
        return self._elements | self._runs

    @property
    def data(self) -> np.ndarray | None:
        """The values in float32 or float64, if they are known now."""
        untouched = not self._elements and not self._runs
        return self.base if untouched and isinstance(self.base, np.ndarray) else None

    @property
    def is_sparse(self) -> bool:
        """Whether it is zero but for a few pieces, as the gradient of a slice is."""
        return self.base is ZERO and self._written() < self.size

    def read(self, window: Window) -> Node:
        if window.domain and not any(window.strides):
            window = Window(window.offset)
        node = (self._runs if window.domain else self._elements).get(window)
        node = node or self._settled.get(window)
        if node is not None:
            return node
        if self._overlaps(window):
            self.region()
        if isinstance(self.base, Node):
            return self.base
        if isinstance(self.base, np.ndarray):
            node = self._settled[window] = _read_data(self.base, window)
            return node
        return memory.load(self.base[0], window.shifted(self.base[1]))

    def write(self, window: Window, node: Node) -> None:
        if window not in self._runs and self._overlaps(window):
            self.region()
        self.place(window, node)

    def place(self, window: Window, node: Node) -> None:
        """Write a piece where no other lies."""
        self._settled = {}
        if window.domain and not node.domain and window.size == self.size:
            self.base, self._runs = node, {}
        else:
            (self._runs if window.domain else self._elements)[window] = node

    def region(self) -> Region:
        """Put the contents in memory."""
        if self.data is not None:
            return memory.table(self.data), 0
        if self._elements or self._runs or not isinstance(self.base, tuple):
            # Equal contents share a buffer, so that equal expressions of them are one node too.
            base = object() if isinstance(self.base, np.ndarray) else self.base
            key = self.size, base, *self.pieces.items()
            if (buffer := _buffers.get(key)) is None:
                buffer = _buffers[key] = self.store_in(memory.allocate(self.size, self.depth), 0)
            self.base = buffer, 0
            self._settled, self._elements, self._runs = self.pieces, {}, {}
        return self.base

    @property
    def depth(self) -> int:
        base = self.base[0] if isinstance(self.base, tuple) else self.base
        nodes = [*self.pieces.values(), base if isinstance(base, Node) else ZERO]
        return max(node.depth for node in nodes)

    def store_in(self, buffer: Node, offset: int) -> Node:
        """Write the contents to a padded region, and return the buffer's new version."""
        if self._written() < self.size:
            beneath = Storage(self.size, self.base)
            short = self.size <= MAX_SCALARS
            windows = [Window(i) for i in range(self.size)] if short else [memory.whole(self.size)]
            buffer = self._store(buffer, offset, {w: beneath.read(w) for w in windows})
        return self._store(buffer, offset, self.pieces)

    def _store(self, buffer: Node, offset: int, pieces: dict[Window, Node]) -> Node:
        padded = memory.whole(self.size) if self.size > MAX_SCALARS else None
        stores = [
            memory.store(buffer, window.shifted(offset), node, overrun=window == padded)
            for window, node in pieces.items()
        ]
        return memory.join(buffer, stores)

    def _written(self) -> int:
        return len(self._elements) + sum(window.size for window in self._runs)

    def _overlaps(self, window: Window) -> bool:
        """Whether the window may share an element with a piece other than itself."""
        if not window.domain and not self._runs:
            return False
        low, high = window.bounds()
        if window.domain and any(low <= piece.offset <= high for piece in self._elements):
            return True
        return any(
            first <= high and low <= last and not _interleave(window, run)
            for run, (first, last) in zip(self._runs, map(Window.bounds, self._runs), strict=True)
        )


def _interleave(one: Window, other: Window) -> bool:
    """Whether two windows step past each other, as the columns of a matrix do."""
    step = math.gcd(*one.strides, *other.strides)
    return step > 1 and (one.offset - other.offset) % step != 0


def _read_data(data: np.ndarray, window: Window) -> Node:
    if not window.domain:
        return number(data[window.offset])
    extents = [n if stride else 1 for n, stride in zip(window.domain, window.strides, strict=True)]
    values = as_strided(data[window.offset :], extents, [data.itemsize * s for s in window.strides])
    if len(window.domain) == 1:
        return column(values)
    values = np.array(values, order="C")  # laid out as the loops will read it
    if (values == values.flat[0]).all():
        return number(values.flat[0])
    strides = tuple(
        s // data.itemsize * (n > 1) for n, s in zip(extents, values.strides, strict=True)
    )
    return memory.load(memory.table(values), Window(0, window.domain, strides))
