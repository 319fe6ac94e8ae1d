"""Sums, moments and extremes along axes."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold
from typing import Any

import numpy as np

from ..ir import memory
from ..ir.arrays import Array, Axes, elementwise, loop_axes
from ..ir.elementary import power, sqrt
from ..ir.memory import IDENTITIES, Window
from ..ir.nodes import Node, equal, is_nan, maximum, minimum, number, shared, truth, where
from ..ir.sums import add_all, total
from .rules import rule

Dims = int | Sequence[int] | None
PAIRWISE: dict[str, Callable[[Node, Node], Node]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": maximum,
    "min": minimum,
}


def axes_of(array: Array, dims: Dims) -> set[int]:
    dims = [dims] if isinstance(dims, int) else dims or range(array.ndim)
    return {dim % array.ndim for dim in dims} if array.ndim else set()


def reduce(
    combine: str, array: Array, dims: Dims, keepdim: bool, loops: Axes | None = None
) -> Array:
    axes = axes_of(array, dims)
    loops = loop_axes(array.shape) if loops is None else loops
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(array.shape))
    result = Array.full(shape, IDENTITIES[combine])
    groups = defaultdict(list)  # the cells that meet in each part of the result
    for window, cell in zip(
        result.expand(array.shape).windows(loops), array.cells(loops), strict=True
    ):
        groups[window].append(cell)
    cells = {
        window: add_all(group) if combine == "add" else fold(PAIRWISE[combine], group)
        for window, group in groups.items()
    }
    if not axes.intersection(loops):
        for window, cell in cells.items():
            result.storage.place(window, cell)
    elif axes.issuperset(loops):
        for window, cell in cells.items():
            result.storage.place(Window(window.offset), _reduce_loop(combine, cell, window.size))
    else:
        depth = max(cell.depth for cell in cells.values())
        buffer = result.storage.store_in(memory.allocate(result.size, depth), 0)
        for window, cell in cells.items():
            buffer = memory.join(buffer, [memory.store(buffer, window, cell, combine)])
        result = Array.in_memory(shape, buffer)
    return result if keepdim else result.permute([a for a in range(array.ndim) if a not in axes])


def _reduce_loop(combine: str, cell: Node, length: int) -> Node:
    if combine == "add":
        return total(cell, length)
    if cell.domain:
        return shared("reduce", (cell,), combine)
    return power(cell, number(length)) if combine == "mul" else cell


@rule("sum")
def sum_(x: Array, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
    return reduce("add", x, dims, keepdim)


@rule("prod")
def prod(x: Array, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
    return reduce("mul", x, dims, keepdim)


@rule("mean")
def mean(x: Array, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
    count = math.prod(x.shape[axis] for axis in axes_of(x, dims))
    return elementwise(operator.truediv, sum_(x, dims, keepdim), count)


@rule("var")
def var(x: Array, dims: Dims = None, correction: Any = None, keepdim: bool = False) -> Array:
    count = math.prod(x.shape[axis] for axis in axes_of(x, dims))
    squares = elementwise(lambda x, centre: (x - centre) * (x - centre), x, mean(x, dims, True))
    freedom = max(count - (1 if correction is None else correction), 0)
    return elementwise(operator.truediv, sum_(squares, dims, keepdim), freedom)


@rule("var_mean")
def var_mean(
    x: Array, dims: Dims = None, correction: Any = None, keepdim: bool = False
) -> list[Array]:
    return [var(x, dims, correction, keepdim), mean(x, dims, keepdim)]


@rule("std")
def std(x: Array, dims: Dims = None, correction: Any = None, keepdim: bool = False) -> Array:
    return elementwise(sqrt, var(x, dims, correction, keepdim))


@rule("native_layer_norm")
def layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> list[Array]:
    variance, centre = var_mean(x, range(-len(shape), 0), 0, True)
    inverse = elementwise(lambda variance: 1.0 / sqrt(variance + eps), variance)
    terms = x, centre, inverse, 1.0 if weight is None else weight, 0.0 if bias is None else bias
    return [elementwise(lambda x, m, s, w, b: (x - m) * s * w + b, *terms), centre, inverse]


def reduce_loss(losses: Array, reduction: int) -> Array:
    return losses if reduction == 0 else mean(losses) if reduction == 1 else sum_(losses)


@rule("amax")
def amax(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return reduce("max", x, dims, keepdim)


@rule("amin")
def amin(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return reduce("min", x, dims, keepdim)


@rule("any")
def any_(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return x if dims == () else elementwise(truth, sum_(elementwise(truth, x), dims, keepdim))


@rule("all")
def all_(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return elementwise(operator.invert, any_(elementwise(operator.invert, x), dims, keepdim))


def positions_along(x: Array, dim: int) -> Array:
    """The positions 0, 1, 2, ... along one axis, in a shape that broadcasts with ``x``."""
    shape = [size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)]
    return Array.of(np.arange(math.prod(shape)).reshape(shape))


def first_extreme(combine: str, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    if dim is None or not x.ndim:
        x, dim, keepdim = x.reshape((x.size,)), 0, False
    candidates = elementwise(
        lambda x, best, position: where(equal(x, best) | is_nan(x), position, math.inf),
        x,
        reduce(combine, x, dim, True),
        positions_along(x, dim),
    )
    return reduce("min", candidates, dim, keepdim)


def _extreme(combine: str, x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    values = reduce(combine, x, dim, keepdim)
    return values if dim is None else [values, first_extreme(combine, x, dim, keepdim)]


for _name in ("max", "min"):
    rule(_name)(partial(_extreme, _name))
    rule(f"arg{_name}")(partial(first_extreme, _name))


@rule("linalg_vector_norm")
def vector_norm(
    x: Array, order: float = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    if math.isinf(order):
        return reduce("max" if order > 0 else "min", elementwise(abs, x), dims, keepdim)
    if order == 0:
        return sum_(elementwise(truth, x), dims, keepdim)
    powers = sum_(elementwise(lambda x: power(abs(x), number(order)), x), dims, keepdim)
    return elementwise(power, powers, 1 / order)
