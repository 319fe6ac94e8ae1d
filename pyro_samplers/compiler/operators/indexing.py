"""Operators that read or write at positions given by tensors.

Each works out flat positions in a row-major array, and leaves the rest to ``take`` and ``put``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import memory
from ..ir.arrays import Array, broadcast_shape, dense_strides, elementwise, loop_axes
from ..ir.memory import Window
from ..ir.nodes import Node, equal, where
from ..trace.tape import NotCompilable
from .reductions import any_, positions_along
from .rules import Effects, rule


def take(x: Array, positions: Array) -> Array:
    if x.data is not None and positions.data is not None:
        return Array.of(x.data.ravel()[positions.data.astype(np.int64)])
    storage = x.contiguous().storage

    def read(position: Node) -> Node:
        if position.op == "constant":
            return storage.read(Window(int(position.detail)))
        return memory.gather(*storage.region(), position)

    return elementwise(read, positions)


def put(x: Array, positions: Array, values: Any, accumulate: bool) -> Array:
    result = x.clone()
    cells = list(
        zip(positions.cells(), Array.of(values).expand(positions.shape).cells(), strict=True)
    )
    domain = tuple(positions.shape[axis] for axis in loop_axes(positions.shape))
    if not domain and all(position.op == "constant" for position, _ in cells):
        for position, value in cells:
            window = Window(int(position.detail))
            result.storage.write(
                window, result.storage.read(window) + value if accumulate else value
            )
        return result
    depth = max(result.storage.depth, *(node.depth for cell in cells for node in cell))
    buffer = result.storage.store_in(memory.allocate(x.size, depth), 0)
    combine = "add" if accumulate else None
    scatters = [memory.scatter(buffer, domain, *cell, combine) for cell in cells]
    return Array.in_memory(x.shape, memory.join(buffer, scatters))


def _checked(effects: Effects, index: Array, size: int, wraps: bool) -> Array:
    """An index in range. Torch has checked one that is data; a varying one is checked when run."""
    if index.data is not None:
        return Array.of(index.data % max(size, 1))
    if wraps:
        index = elementwise(lambda i: where(i < 0.0, i + size, i), index)
    outside = elementwise(lambda i: ~((i >= 0.0) & (i < size)), index)
    effects.checks.append(Node("check_index", (any_(outside).item(),), depth=effects.depth))
    return elementwise(lambda i, outside: where(outside, 0.0, i), index, outside)


@rule("guard", effects=True)
def guard(effects: Effects, holds: Array) -> list[Array]:
    """Note a miss unless Python would take the same branch as in the recording."""
    effects.checks.append(
        Node("guard", (~holds.item(), *effects.last_guard()), depth=effects.depth)
    )
    return []


def _flat_positions(shape: tuple[int, ...], indices: Sequence[Array]) -> Array:
    """Positions in the flattened array, from one index for each axis. They broadcast."""
    result = broadcast_shape(indices)
    terms = list(zip(indices, dense_strides(shape), strict=True))
    known = sum((i.data * stride for i, stride in terms if i.data is not None), np.zeros(()))
    positions = Array.of(np.asarray(known)).expand(result)
    for index, stride in terms:
        if index.data is None:
            positions = elementwise(lambda p, i, stride: p + i * stride, positions, index, stride)
    return positions


def _advanced_positions(effects: Effects, x: Array, indices: Sequence[Array | None]) -> Array:
    """The positions that advanced indexing selects.

    By NumPy's rule the indexed axes are replaced where they stand, or first if they lie apart.
    """
    per_axis: list[Array | None] = []
    for index in indices:
        if index is None or not index.is_truth:
            size = x.shape[len(per_axis)]
            per_axis.append(None if index is None else _checked(effects, index, size, wraps=True))
        elif index.data is None:
            raise NotCompilable("it selects by a mask that varies; torch.where compiles")
        else:
            per_axis += map(Array.of, np.nonzero(index.data))
    per_axis += [None] * (x.ndim - len(per_axis))
    given = {axis: index for axis, index in enumerate(per_axis) if index is not None}
    sliced = [axis for axis in range(x.ndim) if axis not in given]
    leading = min(given) if max(given) - min(given) < len(given) else 0
    for axis in given:
        for _ in sliced[leading:]:
            given[axis] = given[axis].unsqueeze(-1)
    index_ndim = max(index.ndim for index in given.values()) - len(sliced[leading:])
    for rank, axis in enumerate(sliced):
        trailing = len(sliced) - 1 - rank + (index_ndim if rank < leading else 0)
        given[axis] = Array.of(np.arange(x.shape[axis]).reshape(-1, *[1] * trailing))
    return _flat_positions(x.shape, [given[axis] for axis in range(x.ndim)])


def _positions_along(effects: Effects, x: Array, dim: int, index: Array) -> Array:
    """The positions for gather and scatter, where the other axes keep their own."""
    if not x.ndim or not index.ndim:
        return _checked(effects, index, x.size, wraps=False)
    indices = [positions_along(index, axis) for axis in range(index.ndim)]
    indices[dim] = _checked(effects, index, x.shape[dim], wraps=False)
    return _flat_positions(x.shape, indices)


def _picks_a_cell(x: Array, dim: int, index: Array) -> bool:
    """Whether an index picks one element of each short row of a long array, as a category does.

    A choice among the cells then needs no memory, and so fuses with the loop around it.
    """
    loops = loop_axes(x.shape)
    is_short = bool(loops) and dim % x.ndim not in loops
    return is_short and index.shape == x.narrow(dim, 0, 1).shape


def _slice_positions(effects: Effects, x: Array, dim: int, index: Array) -> Array:
    """The positions for operators that take whole slices along one axis."""
    if not x.ndim:
        return Array.of(np.zeros(()))
    index = _checked(effects, index.reshape((index.size,)), x.shape[dim], wraps=False)
    return _advanced_positions(effects, x, [None] * (dim % x.ndim) + [index])


@rule("index", effects=True)
def index_(effects: Effects, x: Array, indices: Sequence[Array | None]) -> Array:
    return take(x, _advanced_positions(effects, x, indices))


@rule("index_put", "_index_put_impl", effects=True)
def index_put(
    effects: Effects,
    x: Array,
    indices: Sequence[Array | None],
    values: Array,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Array:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.is_truth and values.size == 1:
        while mask.ndim < x.ndim:
            mask = mask.unsqueeze(-1)
        value = values.item()
        return elementwise(lambda m, x: where(m, x + value if accumulate else value, x), mask, x)
    positions = _advanced_positions(effects, x, indices)
    while values.ndim > positions.ndim:
        values = values.select(0, 0)
    return put(x, positions, values, accumulate)


@rule("index_select", effects=True)
def index_select(effects: Effects, x: Array, dim: int, index: Array) -> Array:
    return take(x, _slice_positions(effects, x, dim, index))


@rule("index_add", effects=True)
def index_add(
    effects: Effects, x: Array, dim: int, index: Array, source: Array, alpha: float = 1
) -> Array:
    scaled = elementwise(lambda value: value * alpha, source)
    return put(x, _slice_positions(effects, x, dim, index), scaled, accumulate=True)


@rule("gather", effects=True)
def gather(effects: Effects, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not _picks_a_cell(x, dim, index):
        return take(x, _positions_along(effects, x, dim, index)) if index.size else index

    def pick(index: Node, result: Node, *others: Node) -> Node:
        for position, other in enumerate(others, 1):
            result = where(equal(index, position), other, result)
        return result

    choices = [x.narrow(dim, position, 1) for position in range(x.shape[dim])]
    return elementwise(pick, _checked(effects, index, x.shape[dim], wraps=False), *choices)


@rule("scatter", effects=True)
def scatter(
    effects: Effects, x: Array, dim: int, index: Array, source: Any, reduce: str | None = None
) -> Array:
    if reduce not in (None, "add"):
        raise NotCompilable(f"scatter with reduce={reduce!r} has no native version")
    source = Array.of(source)
    for axis, size in enumerate(index.shape[: source.ndim]):
        source = source.narrow(axis, 0, size)
    if not _picks_a_cell(x, dim, index):
        return put(x, _positions_along(effects, x, dim, index), source, accumulate=reduce == "add")

    def update(old: Node, position: Node, index: Node, new: Node) -> Node:
        return where(equal(index, position), old + new if reduce else new, old)

    index = _checked(effects, index, x.shape[dim], wraps=False)
    return elementwise(update, x, positions_along(x, dim), index, source)


@rule("scatter_add", effects=True)
def scatter_add(effects: Effects, x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(effects, x, dim, index, source, "add")


@rule("masked_select", effects=True)
def masked_select(effects: Effects, x: Array, mask: Array) -> Array:
    shape = broadcast_shape([x, mask]) or (1,)
    return index_(effects, x.expand(shape), [mask.expand(shape)])


@rule("masked_scatter", effects=True)
def masked_scatter(effects: Effects, x: Array, mask: Array, source: Array) -> Array:
    shape = broadcast_shape([x, mask])
    positions = _advanced_positions(effects, x.expand(shape), [mask.expand(shape)])
    values = source.reshape((source.size,)).narrow(0, 0, positions.size)
    return put(x.expand(shape), positions, values, accumulate=False)
