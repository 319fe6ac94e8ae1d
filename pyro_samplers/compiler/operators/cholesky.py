"""The Cholesky factor and its gradient. Where torch raises for a bad matrix, they are NaN here."""

from __future__ import annotations

import math
import operator

import numpy as np

from ..ir import memory
from ..ir.arrays import Array, elementwise
from ..ir.elementary import sqrt
from ..ir.nodes import where
from ..runtime import symbols
from . import fortran
from .fortran import Input, Output
from .layout import stack, tril
from .linalg import each_matrix, entries, less_products, solve_triangular
from .products import mm
from .rules import rule

_MAX_UNROLLED = 12  # smaller matrices are spelled out, and a batch of them fills the lanes
_MIN_BLOCK, _MAX_BLOCKS = 32, 6
_BLOCK, _MAX_WHOLE = 96, 512  # a larger matrix goes in blocks, which threads can share


@rule("linalg_cholesky_ex")
def cholesky(x: Array, upper: bool = False, check_errors: bool = False) -> list[Array]:
    if not x.size:
        return [x, Array.dense(x.shape[:-2])]
    x = x.mT if upper else x
    small = x.shape[-1] <= _MAX_UNROLLED
    lower, status = _unrolled_cholesky(x) if small else each_matrix(_lapack_cholesky, x)
    failed = status.unsqueeze(-1).unsqueeze(-1)
    lower = tril(elementwise(lambda failed, x: where(failed, math.nan, x), failed, lower))
    return [lower.mT if upper else lower, status]


def _unrolled_cholesky(x: Array) -> list[Array]:
    lower, status = entries(x), Array.dense(x.shape[:-2])
    for j, pivot_row in enumerate(lower):
        pivot = less_products(pivot_row[j], pivot_row[:j], pivot_row[:j])
        status = elementwise(
            lambda status, pivot, order: where(status | (pivot > 0.0), status, order),
            *(status, pivot, j + 1),
        )
        pivot_row[j] = elementwise(sqrt, pivot)
        for row in lower[j + 1 :]:
            rest = less_products(row[j], row[:j], pivot_row[:j])
            row[j] = elementwise(lambda rest, root: rest * (1.0 / root), rest, pivot_row[j])
    return [stack([stack(row, -1) for row in lower], -2), status]


def _lapack_cholesky(x: Array) -> list[Array]:
    n = x.shape[0]
    starts = range(0, n, n if n <= _MAX_WHOLE else _BLOCK)
    buffer = fortran.writable(x, spare=len(starts))
    for number, j in enumerate(starts):
        width = min(starts.step, n - j)
        left, block, below = ((Output(at), n) for at in (j * n, j * n + j, (j + width) * n + j))
        if j:
            arguments = *"TN", width, n - j, j, -1.0, *left, *left, 1.0, *block
            buffer = fortran.call(symbols.blas("dgemm"), buffer, *arguments)
        arguments = "U", width, *block, Output(n * n + number)
        buffer = fortran.call(symbols.lapack("dpotrf"), buffer, *arguments)
        if rest := n - j - width:
            arguments = *"LUTN", width, rest, 1.0, *block, *below
            buffer = fortran.call(symbols.blas("dtrsm"), buffer, *arguments)
    status = fortran.integer(buffer, n * n)
    for number, j in enumerate(starts[1:], 1):
        own = fortran.integer(buffer, n * n + number)
        status = where(status, status, where(own, own + j, 0.0))
    return [Array.in_memory(x.shape, buffer), Array.of(status)]


@rule("pyro_samplers::cholesky_backward")
def cholesky_backward(grad: Array, lower: Array) -> Array:
    """The gradient of a Cholesky factor, in a sixth of torch's work.

    It undoes the factorisation from its last column to its first.
    """
    if grad.shape[-1] <= _MAX_UNROLLED:
        doubled = _unrolled_backward(grad, lower)
    else:
        doubled = each_matrix(_blocked_backward, grad, lower)[0]
    return elementwise(operator.mul, doubled, 0.5)


def _unrolled_backward(grad: Array, lower: Array) -> Array:
    rows, factor = entries(grad), entries(lower)
    for j in reversed(range(len(rows))):
        inverse = elementwise(lambda root: 1.0 / root, factor[j][j])
        for i in reversed(range(j, len(rows))):
            if i == j:
                below = [[row[j] for row in matrix[j + 1 :]] for matrix in (rows, factor)]
                rows[j][j] = less_products(rows[j][j], *below)
            rows[j][i] = rows[i][j] = elementwise(operator.mul, rows[i][j], inverse)
        for k in range(j):
            rows[j][k] = less_products(rows[j][k], rows[j][j:], [row[k] for row in factor[j:]])
            for row in rows[j + 1 :]:
                row[k] = less_products(row[k], [row[j]], [factor[j][k]])
    return stack([stack(row, -1) for row in rows], -2)


def _blocked_backward(grad: Array, lower: Array) -> list[Array]:
    n, gemm, trsm = grad.shape[0], symbols.blas("dgemm"), symbols.blas("dtrsm")
    if n < 2 * _MIN_BLOCK:
        return [_block_backward(grad, lower)]
    buffer, (factor, origin) = fortran.writable(tril(grad), lower), lower.region()
    bounds = np.linspace(0, n, min(n // _MIN_BLOCK, _MAX_BLOCKS) + 1).astype(int).tolist()
    for j, k in reversed(list(zip(bounds, bounds[1:], strict=False))):
        width, rest = k - j, n - k
        # The blocks left of the diagonal one, on it, below the first and below the second.
        corners = j * n, j * n + j, k * n, k * n + j
        left, block, corner, below = ((Input(factor, origin + at), n) for at in corners)
        d_left, d_block, d_corner, d_below = ((Output(at), n) for at in corners)
        if rest:
            buffer = fortran.call(trsm, buffer, *"LUNN", width, rest, 1.0, *block, *d_below)
            sizes = width, width, rest
            buffer = fortran.call(
                gemm, buffer, *"NT", *sizes, -1.0, *below, *d_below, 1.0, *d_block
            )
        target, source = (
            Array.in_memory((n, n), *region).narrow(0, j, width).narrow(1, j, width)
            for region in ((buffer, 0), (factor, origin))
        )
        (window,), (cell,) = target.windows(), _block_backward(target, source).cells()
        buffer = memory.join(buffer, [memory.store(buffer, window, cell)])
        for form, height, inner, first, second, result in (
            ("NN", rest, width, left, d_below, d_corner),
            ("NT", width, rest, corner, d_below, d_left),
            ("NN", width, width, left, d_block, d_left),
        ):
            if j and height and inner:
                arguments = *form, j, height, inner, -1.0, *first, *second, 1.0, *result
                buffer = fortran.call(gemm, buffer, *arguments)
    return [_mirrored(Array.in_memory((n, n), buffer))]


def _block_backward(grad: Array, lower: Array) -> Array:
    lower = lower.contiguous()
    middle = solve_triangular(lower.mT, _mirrored(mm(lower.mT, tril(grad))), upper=True)
    return solve_triangular(lower, middle, upper=False, left=False)


def _mirrored(x: Array) -> Array:
    """The symmetric matrix with the same lower triangle."""
    return elementwise(where, np.tri(x.shape[0]), x, x.mT)
