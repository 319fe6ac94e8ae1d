"""Matrix products: fused into the loops around them if narrow, and by BLAS otherwise."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from ..ir import memory
from ..ir.arrays import Array, elementwise
from ..runtime import symbols
from . import fortran
from .fortran import Output
from .indexing import put, take
from .reductions import reduce, sum_
from .rules import rule

_MAX_UNROLLED = 16  # wider, a call of BLAS adds about 60 ns, and saves milliseconds of compiling
_MAX_UNROLLED_DATA = 64  # as a product and its gradient then share one pass over the data
_LEAST_SPARSITY = 12  # elements for each non-zero. With fewer, BLAS is as fast as an index.


@rule("mm")
def mm(left: Array, right: Array) -> Array:
    shape: tuple[int, ...] = (*left.shape, right.shape[1])
    factors = left.unsqueeze(2).expand(shape), right.unsqueeze(0).expand(shape)
    strides = [max(factor.strides[axis] for factor in factors) for axis in range(3)]
    longest = max(range(3), key=lambda axis: (shape[axis], -strides[axis]))
    work = left.size * right.shape[1]
    has_data = left.storage.data is not None or right.storage.data is not None
    if work > (_MAX_UNROLLED_DATA if has_data else _MAX_UNROLLED) * shape[longest]:
        if shape[1] <= memory.MAX_SCALARS:  # a few outer products
            return sum_(elementwise(operator.mul, *factors), 1)
        if shape[2] == 1 and (product := _sparse_product(left, right)):
            return product
        if shape[0] == 1 and (product := _sparse_product(right.mT, left.mT)):
            return product.mT
        return _gemm(left, right)
    loops = (longest,) if shape[longest] > memory.MAX_SCALARS and work else ()
    cells = map(operator.mul, factors[0].cells(loops), factors[1].cells(loops))
    return reduce("add", Array.from_cells(shape, cells, loops), 1, False, loops)


def _sparse_product(matrix: Array, column: Array) -> Array | None:
    """The product by only the entries that count, if the matrix is data and mostly zeros."""
    data = matrix.data
    if data is None or _LEAST_SPARSITY * np.count_nonzero(data) > data.size:
        return None
    rows, places = np.nonzero(data)
    terms = elementwise(operator.mul, data[rows, places], take(column, Array.of(places)))
    lost = sum_(elementwise(lambda x: x - x, column)).item()  # as zero times infinity is NaN
    return put(Array.full((len(data), 1), lost), Array.of(rows), terms, accumulate=True)


def _gemm(left: Array, right: Array) -> Array:
    (rows, inner), columns = left.shape, right.shape[1]
    buffer = memory.allocate(rows * columns, max(left.storage.depth, right.storage.depth))
    (a, a_flipped), (b, b_flipped) = fortran.untransposed(left), fortran.untransposed(right)
    if columns == 1 or rows == 1:
        matrix, vector, flipped = (a, b, not a_flipped) if columns == 1 else (b, a, b_flipped)
        height, width = matrix.shape
        arguments = "NT"[flipped], width, height, 1.0, matrix, width, vector, 1, 0.0, Output(), 1
        buffer = fortran.call(symbols.blas("dgemv"), buffer, *arguments)
    else:
        buffer = fortran.call(
            symbols.blas("dgemm"),
            buffer,
            *("NT"[b_flipped], "NT"[a_flipped], columns, rows, inner),
            *(1.0, b, b.shape[1], a, a.shape[1], 0.0, Output(), columns),
        )
    return Array.in_memory((rows, columns), buffer)


@rule("mv")
def mv(matrix: Array, vector: Array) -> Array:
    return mm(matrix, vector.unsqueeze(1)).select(1, 0)


@rule("dot", "vdot")
def dot(left: Array, right: Array) -> Array:
    return sum_(elementwise(operator.mul, left, right))


@rule("bmm")
def bmm(left: Array, right: Array) -> Array:
    if left.shape[0] == 1:
        return mm(left.select(0, 0), right.select(0, 0)).unsqueeze(0)
    return sum_(elementwise(operator.mul, left.unsqueeze(3), right.unsqueeze(1)), 2)


def _add_product(
    product: Callable[[Array, Array], Array],
    x: Array,
    left: Array,
    right: Array,
    beta: float = 1,
    alpha: float = 1,
) -> Array:
    return elementwise(lambda x, y: x * beta + y * alpha, x if beta else 0, product(left, right))


for _name, _product in {"addmm": mm, "addmv": mv, "baddbmm": bmm}.items():
    rule(_name)(partial(_add_product, _product))
