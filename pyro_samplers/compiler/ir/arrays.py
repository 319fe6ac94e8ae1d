"""Symbolic tensors: strided views of a storage, as in torch.

Long axes become loops. Short ones are unrolled, so that an array is a list of *cells*: one node
for each combination of the short axes' indices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .memory import MAX_SCALARS, Window
from .nodes import Node, Operand, number
from .storage import Region, Storage

Shape = tuple[int, ...]
Axes = tuple[int, ...]

MAX_CELLS = 32
_FULL_VECTORS = 16  # an axis this long keeps the lanes busy


@lru_cache(maxsize=1024)
def loop_axes(shape: Shape) -> Axes:
    """The axes of a shape that become loops, outermost first."""
    longest, cells, loops = max(shape, default=0), 1, []
    for axis in sorted(range(len(shape)), key=shape.__getitem__):
        size = shape[axis]
        short = size <= MAX_SCALARS or (size <= _FULL_VECTORS and 4 * size <= longest)
        if short and cells * size <= MAX_CELLS:
            cells *= size
        else:
            loops.append(axis)
    if loops and shape[max(loops)] >= _FULL_VECTORS:
        loops.sort()
    return tuple(loops) if cells else ()


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


class Array(NamedTuple):
    storage: Storage
    offset: int
    shape: Shape
    strides: Shape  # zero on axes of length one
    is_truth: bool = False  # what tells a mask from an index

    @staticmethod
    def dense(shape: Sequence[int], storage: Storage | None = None) -> Array:
        """A row-major array, of zeros unless a storage is given."""
        shape = tuple(shape)
        return Array(storage or Storage(math.prod(shape)), 0, shape, dense_strides(shape))

    @staticmethod
    def in_memory(shape: Sequence[int], buffer: Node, offset: int = 0) -> Array:
        return Array.dense(shape, Storage(math.prod(shape), (buffer, offset)))

    @staticmethod
    def full(shape: Sequence[int], value: Operand) -> Array:
        return Array.dense(shape, Storage(math.prod(shape), number(value)))

    @staticmethod
    def of(value: Any) -> Array:
        """The symbolic form of an array, a number, a node or NumPy data."""
        if isinstance(value, Array):
            return value
        if not isinstance(value, np.ndarray):
            return Array(Storage(1, number(value)), 0, (), ())
        return Array.dense(value.shape, Storage(value.size, value.astype(np.float64).ravel()))

    @staticmethod
    def from_cells(shape: Shape, cells: Iterable[Node], loops: Axes | None = None) -> Array:
        array = Array.dense(shape)
        array.place(cells, loops)
        return array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether it is its whole storage, in row-major order."""
        return self.strides == dense_strides(self.shape) and self.size == self.storage.size

    @property
    def data(self) -> np.ndarray | None:
        """The values, if they are known now."""
        data = self.storage.data
        if data is None:
            return None
        doubles = np.asarray(data[self.offset :], np.float64)
        return as_strided(doubles, self.shape, [8 * s for s in self.strides])

    def windows(self, loops: Axes | None = None) -> list[Window]:
        if not self.shape:
            return [Window(self.offset)]
        loops = loop_axes(self.shape) if loops is None else loops
        offsets = [self.offset] if self.size else []
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            if size > 1 and axis not in loops:
                offsets = [offset + i * stride for offset in offsets for i in range(size)]
        domain = tuple([self.shape[axis] for axis in loops])
        strides = tuple([self.strides[axis] for axis in loops])
        return [Window(offset, domain, strides) for offset in offsets]

    def cells(self, loops: Axes | None = None) -> list[Node]:
        return [self.storage.read(window) for window in self.windows(loops)]

    def item(self) -> Node:
        return self.storage.read(Window(self.offset))

    def place(self, cells: Iterable[Node], loops: Axes | None = None) -> None:
        """Fill a part of a new storage that nothing was written to yet."""
        for window, cell in zip(self.windows(loops), cells, strict=True):
            self.storage.place(window, cell)

    def assign(self, source: Array) -> None:
        """Overwrite the elements in place."""
        if self.is_dense and source.is_dense and self.shape == source.shape:
            vars(self.storage).update(vars(source.storage.copy()))
            return
        cells = source.expand(self.shape).cells()
        if self.size == self.storage.size:
            vars(self.storage).update(vars(Storage(self.size)))
            self.place(cells)
        else:
            for window, cell in zip(self.windows(), cells, strict=True):
                self.storage.write(window, cell)

    def clone(self) -> Array:
        if self.is_dense:
            return Array.dense(self.shape, self.storage.copy())
        data = self.data
        return Array.from_cells(self.shape, self.cells()) if data is None else Array.of(data)

    def contiguous(self) -> Array:
        return self if self.is_dense else self.clone()

    def region(self) -> Region:
        """Where the elements lie in memory, in row-major order."""
        if self.strides != dense_strides(self.shape):
            return self.clone().storage.region()
        buffer, offset = self.storage.region()
        return buffer, offset + self.offset

    def reshape(self, shape: Sequence[int]) -> Array:
        return Array.dense(shape, self.contiguous().storage)

    def expand(self, shape: Shape) -> Array:
        if shape == self.shape:
            return self
        sizes = zip(self.shape, shape[len(shape) - self.ndim :], strict=True)
        if any([size not in (1, wanted) for size, wanted in sizes]):
            raise ValueError(f"An array of shape {self.shape} does not expand to {shape}.")
        return self._replace(shape=shape, strides=(0,) * (len(shape) - self.ndim) + self.strides)

    def permute(self, axes: Sequence[int]) -> Array:
        return self._replace(
            shape=tuple(self.shape[axis] for axis in axes),
            strides=tuple(self.strides[axis] for axis in axes),
        )

    @property
    def mT(self) -> Array:
        return self.permute([*range(self.ndim - 2), -1, -2])

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Array:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis], strides[axis] = length, strides[axis] * step * (length > 1)
        return self._replace(offset=offset, shape=tuple(shape), strides=tuple(strides))

    def select(self, axis: int, position: int) -> Array:
        others = [other for other in range(self.ndim) if other != axis % self.ndim]
        return self.narrow(axis, position % self.shape[axis], 1).permute(others)

    def unsqueeze(self, axis: int) -> Array:
        axis %= self.ndim + 1
        return self._replace(
            shape=(*self.shape[:axis], 1, *self.shape[axis:]),
            strides=(*self.strides[:axis], 0, *self.strides[axis:]),
        )


def broadcast_shape(arrays: Sequence[Array]) -> Shape:
    shapes = {array.shape for array in arrays if array.shape} or {()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def elementwise(formula: Callable[..., Operand], *operands: Any) -> Array:
    """Apply a formula on nodes to arrays or numbers, with broadcasting."""
    arrays = [Array.of(operand) for operand in operands]
    shape = broadcast_shape(arrays)
    if not shape:  # the commonest case by far in a model with a Python loop
        return Array(Storage(1, number(formula(*[array.item() for array in arrays]))), 0, (), ())
    cells = zip(*[array.expand(shape).cells() for array in arrays], strict=True)
    return Array.from_cells(shape, [number(formula(*nodes)) for nodes in cells])
