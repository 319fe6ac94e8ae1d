"""Torch's own arithmetic, bit for bit, for whatever feeds a decision that can tie.

Such a value is computed a second time: in its own dtype, and with nothing reordered or fused. Only
the decision reads that copy, so the rest of the function keeps the precision of float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from ..operators import RULES, Effects
from ..operators.cumulative import running_total
from ..operators.pointwise import FORMULAS
from ..operators.reductions import Dims, axes_of, sum_
from .arrays import Array, elementwise
from .elementary import exp, libm, power, sqrt
from .nodes import Node, apply, equal, number, where
from .summation import Order, Term, orders_of_product, orders_of_sum

Round = Callable[[Node], Node]

_MOST_TERMS, _MOST_ELEMENTS = 256, 2**16


def rounded(value: Any, dtype: torch.dtype) -> Any:
    """An array or a number as torch holds it in a dtype. No rewrite looks through the result."""
    if not dtype.is_floating_point or isinstance(value, bool):
        return value
    if isinstance(value, Array) and value.ndim > 1 and 0 < value.strides[-2] < value.strides[-1]:
        return rounded(value.mT, dtype).mT  # torch's order of addition depends on the layout
    if isinstance(value, Array) and value.data is None:
        return elementwise(partial(_rounded, dtype), value)
    if dtype is not torch.float32:
        return value
    with np.errstate(over="ignore"):
        if isinstance(value, Array):
            return Array.of(np.asarray(value.data).astype(np.float32))
        is_rounded = isinstance(value, float) or (isinstance(value, int) and abs(value) > 2**24)
        return float(np.float32(value)) if is_rounded else value


def exact_rule(name: str, dtype: torch.dtype) -> Callable[..., Any]:
    """The rule for operands that are ``rounded`` to a dtype, and a result that will be."""
    round_ = partial(_rounded, dtype)
    if name in _ON_ARRAYS:
        return partial(_ON_ARRAYS[name], dtype)
    if name in _FORMULAS:
        return lambda *args, **options: elementwise(
            partial(_FORMULAS[name], round_, **options), *args
        )
    return RULES[name][0]


def _rounded(dtype: torch.dtype, x: Node) -> Node:
    if x.op == "constant":
        return number(rounded(x.detail, dtype))
    if dtype is torch.float32:
        return x if x.op == "to_float32" else apply("to_float32", x)
    return apply("fence", x) if x.op in ("mul", "div", "add", "sub", "known") else x


def _div(round_: Round, x: Node, y: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return FORMULAS["floor_divide"](x, y)
    quotient = apply("div", x, y)
    return apply("trunc", round_(quotient)) if rounding_mode else quotient


def _pow(round_: Round, x: Node, exponent: Node) -> Node:
    """A power as torch computes it, which spells out a few constant exponents."""
    n = exponent.detail if exponent.op == "constant" else None
    if n in (2, 0.5):
        return power(x, exponent)
    if n == 3:
        return round_(x * x) * x
    if n in (-2, -1, -0.5):
        return apply("div", 1.0, round_(power(x, number(-n))))
    return libm("pow", x, exponent)


def _lerp(round_: Round, start: Node, end: Node, weight: Node) -> Node:
    near, step = abs(weight) < 0.5, round_(end - start)
    return where(near, weight, round_(weight - 1.0)) * step + where(near, start, end)


def _round(round_: Round, x: Node, decimals: int = 0) -> Node:
    scale = round_(number(10.0 ** abs(decimals)))
    if decimals < 0:
        return apply("rint", round_(apply("div", x, scale))) * scale
    return apply("div", apply("rint", round_(x * scale)), scale)


_FORMULAS: dict[str, Callable[..., Node]] = {
    "div": _div,
    "pow": _pow,
    "lerp": _lerp,
    "round": _round,
    "rsqrt": lambda round_, x: apply("div", 1.0, round_(sqrt(x))),
    "sigmoid": lambda round_, x: apply("div", 1.0, round_(round_(exp(-x)) + 1.0)),
    **{
        name: partial(lambda name, round_, x: libm(name, x), name)
        for name in ("log", "log2", "log10", "exp2")
    },
}


def _sum(
    own: torch.dtype, x: Array, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    axes = tuple(sorted(axes_of(x, dims)))
    places = list(np.ndindex(*[x.shape[axis] for axis in axes])) if _is_small(x, axes) else []
    if not own.is_floating_point or len(places) < 2:
        return sum_(x, dims, keepdim)
    moved = x.permute([*axes, *[axis for axis in range(x.ndim) if axis not in axes]])
    terms = [reduce(lambda part, i: part.select(0, i), place, moved) for place in places]
    total = _in_orders(own, orders_of_sum((x.shape, x.strides), axes, own), terms)
    return reduce(Array.unsqueeze, axes, total) if keepdim else total


def _mean(
    own: torch.dtype, x: Array, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    count = math.prod(x.shape[axis] for axis in axes_of(x, dims))
    total = _sum(own, x, dims, keepdim)
    return elementwise(lambda x: apply("div", _rounded(own, x), count), total)


def _product(name: str, own: torch.dtype, left: Array, right: Array) -> Array:
    count, inner = left.shape[-1], max(right.ndim - 2, 0)
    is_small = _is_small(left, (-1,)) and _is_small(right, (inner,))
    if not own.is_floating_point or count < 2 or not is_small:
        return RULES[name][0](left, right)
    orders = orders_of_product((left.shape, left.strides), (right.shape, right.strides), own)
    if right.ndim > 1:
        left, right = left.unsqueeze(-2), right.mT.unsqueeze(-3)
    factors = [[x.select(-1, i) for i in range(count)] for x in (left, right)]
    return _in_orders(own, orders, *factors)


def _add_product(
    name: str,
    own: torch.dtype,
    x: Array,
    left: Array,
    right: Array,
    beta: float = 1,
    alpha: float = 1,
) -> Array:
    def add(x: Node, product: Node) -> Node:
        return _rounded(own, x * beta) + _rounded(own, product) * alpha

    return elementwise(add, x if beta else 0, _product(name, own, left, right))


def _accumulate(
    name: str, own: torch.dtype, effects: Effects, x: Array, *args: Any, **options: Any
) -> Array:
    """Torch adds to the elements of a vector one term after another."""
    if name == "index_put":
        (index, *_), source, *flags = args
        is_plain = any(flags[:1]) and index is not None and not index.is_truth
    else:
        (_, index, source), is_plain = args, not options
    is_vector = is_plain and x.ndim == index.ndim == 1 and source.shape == index.shape
    if not (is_vector and own.is_floating_point and _is_small(index, (0,))):
        return RULES[name][0](effects, x, *args, **options)

    def add(total: Node, place: Node, target: Node, term: Node) -> Node:
        is_hit = equal(place, target) | equal(place - x.size, target)
        return where(is_hit, _rounded(own, apply("add", total, term)), total)

    totals, places = x, np.arange(x.size)
    for i in range(index.size):
        totals = elementwise(add, totals, places, index.select(0, i), source.select(0, i))
    return totals


def _is_small(x: Array, axes: Sequence[int]) -> bool:
    """Whether its sums over some axes may be written out term by term."""
    return 0 < x.size <= _MOST_ELEMENTS and math.prod(x.shape[i] for i in axes) <= _MOST_TERMS


def _in_orders(
    dtype: torch.dtype, orders: Mapping[Order, np.ndarray], *factors: Sequence[Array]
) -> Array:
    """Add up some terms, or the products of two lists of them."""
    count = len(factors[0])

    def total(order: Order, *nodes: Node) -> Node:
        if not isinstance(order, Term):
            parts = [total(part, *nodes) for part in order]
            return reduce(lambda a, b: _rounded(dtype, apply("add", a, b)), parts)
        if len(factors) == 1:
            return nodes[order.place]
        product = apply("mul", *nodes[order.place :: count])
        return product if order.is_fused else _rounded(dtype, product)

    operands = [array for factor in factors for array in factor]
    result, *others = (elementwise(partial(total, order), *operands) for order in orders)
    for other, mask in zip(others, list(orders.values())[1:], strict=True):
        result = elementwise(where, mask, other, result)
    return result


_ON_ARRAYS: dict[str, Callable[..., Array]] = {
    "sum": _sum,
    "mean": _mean,
    **{name: partial(_product, name) for name in ("dot", "mv", "mm", "bmm")},
    **{f"add{name}": partial(_add_product, name) for name in ("mv", "mm")},
    **{name: partial(_accumulate, name) for name in ("index_add", "scatter_add", "index_put")},
    # Torch keeps a running total in float64, whatever the dtype.
    "cumsum": lambda _, x, dim, dtype=None: running_total("add", x, dim, in_order=True),
    "cumprod": lambda _, x, dim, dtype=None: running_total("mul", x, dim, in_order=True),
}
