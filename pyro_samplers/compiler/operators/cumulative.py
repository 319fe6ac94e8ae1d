"""Running totals along an axis."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..ir.arrays import Array, elementwise, loop_axes
from ..ir.elementary import log_add_exp
from ..ir.nodes import apply, number, shared
from .layout import cat
from .reductions import PAIRWISE
from .rules import rule


def running_total(
    combine: str, x: Array, dim: int, dtype: Any = None, *, in_order: bool = False
) -> Array:
    """The running sum or product along an axis.

    ``in_order`` takes in one element at a time, as torch does. That is slower.
    """
    step = partial(apply, combine) if in_order else PAIRWISE[combine]
    if not x.ndim or not x.size:
        return x
    if dim % x.ndim not in loop_axes(x.shape):
        result, running = Array.dense(x.shape), x.select(dim, 0)
        for position in range(x.shape[dim]):
            if position:
                running = elementwise(step, running, x.select(dim, position))
            result.select(dim, position).place(running.cells())
        return result
    loops = (*[axis for axis in loop_axes(x.shape) if axis != dim % x.ndim], dim % x.ndim)
    domain = tuple(x.shape[axis] for axis in loops)
    cells = [shared("running", (c, number(in_order)), combine, domain) for c in x.cells(loops)]
    return Array.from_cells(x.shape, cells, loops)


@rule("cumsum")
def cumsum(x: Array, dim: int, dtype: Any = None) -> Array:
    return running_total("add", x, dim)


@rule("cumprod")
def cumprod(x: Array, dim: int, dtype: Any = None) -> Array:
    return running_total("mul", x, dim)


@rule("logcumsumexp")
def logcumsumexp(x: Array, dim: int) -> Array:
    """The running logsumexp along an axis.

    Each step doubles the stretch that an element has taken in.
    """
    length = x.shape[dim] if x.ndim else 0
    for reach in (2**step for step in range(max(length - 1, 0).bit_length())):
        earlier, later = (x.narrow(dim, start, length - reach) for start in (0, reach))
        x = cat([x.narrow(dim, 0, reach), elementwise(log_add_exp, earlier, later)], dim)
    return x
