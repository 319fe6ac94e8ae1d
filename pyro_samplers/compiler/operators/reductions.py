"""Sums, extremes and running totals along axes."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce as fold
from typing import Any

import numpy as np

from .. import memory
from ..arrays import Array, Axes, elementwise, loop_axes
from ..elementary import exp, log, log_add_exp, power, sqrt
from ..memory import IDENTITIES, Window
from ..mixtures import log_sum_exp
from ..nodes import Node, equal, is_nan, maximum, minimum, number, shared, truth, where
from ..sums import add_all, total
from .layout import cat
from .rules import rule

Dims = int | Sequence[int] | None
_PAIRWISE: dict[str, Callable[[Node, Node], Node]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": maximum,
    "min": minimum,
}


def _axes(array: Array, dims: Dims) -> set[int]:
    dims = [dims] if isinstance(dims, int) else dims or range(array.ndim)
    return {dim % array.ndim for dim in dims} if array.ndim else set()


def reduce(
    combine: str, array: Array, dims: Dims, keepdim: bool, loops: Axes | None = None
) -> Array:
    axes = _axes(array, dims)
    loops = loop_axes(array.shape) if loops is None else loops
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(array.shape))
    result = Array.full(shape, IDENTITIES[combine])
    groups = defaultdict(list)  # the cells that meet in each part of the result
    for window, cell in zip(
        result.expand(array.shape).windows(loops), array.cells(loops), strict=True
    ):
        groups[window].append(cell)
    cells = {
        window: add_all(group) if combine == "add" else fold(_PAIRWISE[combine], group)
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
    count = math.prod(x.shape[axis] for axis in _axes(x, dims))
    return elementwise(operator.truediv, sum_(x, dims, keepdim), count)


@rule("var")
def var(x: Array, dims: Dims = None, correction: Any = None, keepdim: bool = False) -> Array:
    count = math.prod(x.shape[axis] for axis in _axes(x, dims))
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
    """0, 1, 2, ... along one axis, in a shape that broadcasts with ``x``."""
    shape = [size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)]
    return Array.of(np.arange(math.prod(shape)).reshape(shape))


def _first_extreme(combine: str, x: Array, dim: int | None, keepdim: bool) -> Array:
    if dim is None or not x.ndim:
        x, dim, keepdim = x.reshape((x.size,)), 0, False
    candidates = elementwise(
        lambda x, best, position: where(equal(x, best) | is_nan(x), position, math.inf),
        x,
        reduce(combine, x, dim, True),
        positions_along(x, dim),
    )
    return reduce("min", candidates, dim, keepdim)


for _name in ("max", "min"):

    @rule(f"arg{_name}")
    def _position(x: Array, dim: Any = None, keepdim: bool = False, combine: str = _name) -> Array:
        return _first_extreme(combine, x, dim, keepdim)

    @rule(_name)
    def _extreme(x: Array, dim: Any = None, keepdim: bool = False, combine: str = _name) -> Any:
        values = reduce(combine, x, dim, keepdim)
        return values if dim is None else [values, _first_extreme(combine, x, dim, keepdim)]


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


@rule("logsumexp")
def logsumexp(x: Array, dims: Dims, keepdim: bool = False) -> Array:
    axes = _axes(x, dims)
    if len(axes) == 1 and 0 < x.shape[axis := min(axes)] and axis not in loop_axes(x.shape):
        result = elementwise(log_sum_exp, *[x.narrow(axis, i, 1) for i in range(x.shape[axis])])
    else:
        peak = elementwise(lambda m: where(abs(m) < math.inf, m, 0.0), amax(x, dims, True))
        mass = sum_(elementwise(lambda x, m: exp(x - m), x, peak), dims, True)
        result = elementwise(lambda m, mass: m + log(mass), peak, mass)
    return result if keepdim else result.permute([a for a in range(x.ndim) if a not in axes])


@rule("_softmax")
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    exponentials = elementwise(lambda x, m: exp(x - m), x, amax(x, dim, True))
    return elementwise(
        lambda e, mass: e * (1.0 / mass), exponentials, sum_(exponentials, dim, True)
    )


@rule("_log_softmax")
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = elementwise(operator.sub, x, amax(x, dim, True))
    log_mass = elementwise(log, sum_(elementwise(exp, shifted), dim, True))
    return elementwise(operator.sub, shifted, log_mass)


@rule("_softmax_backward_data")
def softmax_backward(grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    inner = sum_(elementwise(operator.mul, grad, y), dim, True)
    return elementwise(lambda grad, y, inner: y * (grad - inner), grad, y, inner)


@rule("_log_softmax_backward_data")
def log_softmax_backward(grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    return elementwise(lambda grad, y, mass: grad - exp(y) * mass, grad, y, sum_(grad, dim, True))


def _running(combine: str, x: Array, dim: int) -> Array:
    if not x.ndim or not x.size:
        return x
    if dim % x.ndim not in loop_axes(x.shape):
        result, running = Array.dense(x.shape), x.select(dim, 0)
        for position in range(x.shape[dim]):
            if position:
                running = elementwise(_PAIRWISE[combine], running, x.select(dim, position))
            result.select(dim, position).place(running.cells())
        return result
    loops = (*[axis for axis in loop_axes(x.shape) if axis != dim % x.ndim], dim % x.ndim)
    domain = tuple(x.shape[axis] for axis in loops)
    cells = [shared("running", (cell,), combine, domain) for cell in x.cells(loops)]
    return Array.from_cells(x.shape, cells, loops)


@rule("cumsum")
def cumsum(x: Array, dim: int, dtype: Any = None) -> Array:
    return _running("add", x, dim)


@rule("cumprod")
def cumprod(x: Array, dim: int, dtype: Any = None) -> Array:
    return _running("mul", x, dim)


@rule("logcumsumexp")
def logcumsumexp(x: Array, dim: int) -> Array:
    """Each step doubles the stretch that an element has taken in."""
    length = x.shape[dim] if x.ndim else 0
    for reach in (2**step for step in range(max(length - 1, 0).bit_length())):
        earlier, later = (x.narrow(dim, start, length - reach) for start in (0, reach))
        x = cat([x.narrow(dim, 0, reach), elementwise(log_add_exp, earlier, later)], dim)
    return x
