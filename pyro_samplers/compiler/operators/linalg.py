"""Solves and determinants. Where torch raises for a bad matrix, the result here is NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..codegen.sparse_loops import Triangular
from ..ir.arrays import Array, dense_strides, elementwise
from ..ir.elementary import exp, log
from ..ir.nodes import ZERO, Node, equal, where
from ..runtime import symbols
from ..trace.tape import NotCompilable
from . import fortran
from .fortran import Output
from .layout import diagonal, stack
from .reductions import prod, sum_
from .rules import rule

_MAX_UNROLLED = 6  # smaller matrices are spelled out, and a batch of them fills the lanes
_MAX_BATCH = 256

Entries = list[list[Array]]  # of a batch of matrices


def entries(x: Array) -> Entries:
    rows = [x.select(-2, i) for i in range(x.shape[-2])]
    return [[row.select(-1, j) for j in range(x.shape[-1])] for row in rows]


def less_products(x: Array, lefts: list[Array], rights: list[Array]) -> Array:
    for left, right in zip(lefts, rights, strict=True):
        x = elementwise(lambda x, left, right: x - left * right, x, left, right)
    return x


def each_matrix(function: Callable[..., list[Array]], *batches: Array) -> list[Array]:
    shape = np.broadcast_shapes(*(batch.shape[:-2] for batch in batches))
    if not shape:
        return function(*batches)
    if math.prod(shape) > _MAX_BATCH:
        raise NotCompilable(f"it factorises or solves more than {_MAX_BATCH} matrices at once")
    batches = tuple(batch.expand(shape + batch.shape[-2:]) for batch in batches)
    results = [
        each_matrix(function, *(batch.select(0, i) for batch in batches)) for i in range(shape[0])
    ]
    return [stack(parts) for parts in zip(*results, strict=True)]


@rule("linalg_solve_triangular")
def solve_triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if not left:
        return solve_triangular(a.mT, b.mT, not upper, True, unitriangular).mT
    if a.shape[-1] <= _MAX_UNROLLED:
        return _substitute(a, b, upper, unitriangular)
    return each_matrix(lambda a, b: [_blas_solve(a, b, upper, unitriangular)], a, b)[0]


def _substitute(a: Array, b: Array, upper: bool, unitriangular: bool) -> Array:
    rows = entries(a)
    solved: dict[int, Array] = {}
    for i in reversed(range(len(rows))) if upper else range(len(rows)):
        known = [rows[i][j].unsqueeze(-1) for j in solved]
        rest = less_products(b.select(-2, i), known, list(solved.values()))
        pivot = elementwise(lambda x: 1.0 if unitriangular else 1.0 / x, rows[i][i])
        solved[i] = elementwise(lambda rest, pivot: rest * pivot, rest, pivot.unsqueeze(-1))
    return stack([solved[i] for i in sorted(solved)], -2)


def _blas_solve(a: Array, b: Array, upper: bool, unitriangular: bool) -> Array:
    (a, a_flipped), (b, b_flipped) = fortran.untransposed(a), fortran.untransposed(b)
    # Fortran sees the transposes, so it solves from the right unless b came transposed.
    options = "RL"[b_flipped], "UL"[upper != a_flipped], "NT"[a_flipped != b_flipped]
    height, width = b.shape
    if b.size == a.shape[0]:
        options = "UL"[upper != a_flipped], "TN"[a_flipped], "NU"[unitriangular]
        arguments = *options, b.size, a, b.size, Output(), 1
        buffer = fortran.call(symbols.blas("dtrsv"), fortran.writable(b, a), *arguments)
        return Array.in_memory((b.size, 1), buffer)
    buffer = fortran.call(
        symbols.blas("dtrsm"),
        fortran.writable(b, a),
        *(*options, "NU"[unitriangular], width, height, 1.0, a, a.shape[0], Output(), width),
    )
    solution = Array.in_memory(b.shape, buffer)
    return solution.mT if b_flipped else solution


@rule("cholesky_solve")
def cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@rule("cholesky_inverse")
def cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    return cholesky_solve(Array.of(np.eye(factor.shape[-1])), factor, upper)


def _lu(x: Array) -> tuple[Node, Node]:
    """A buffer with the LU factors of the transpose and then the pivots, and the status."""
    n = x.shape[0]
    arguments = n, n, Output(), max(n, 1), Output(n * n), Output(n * n + n)
    buffer = fortran.writable(x, spare=n + 1)
    buffer = fortran.call(symbols.lapack("dgetrf"), buffer, *arguments)
    return buffer, fortran.integer(buffer, n * n + n)


def _lapack_solve(a: Array, b: Array) -> list[Array]:
    (factors, status), (n, count) = _lu(a), b.shape
    stride = max(n, 1)  # LAPACK rejects zero, even for an empty matrix
    inputs = fortran.Input(factors, 0), stride, fortran.Input(factors, n * n)
    arguments = "T", n, count, *inputs, Output(), stride, Output(b.size)
    buffer = fortran.call(symbols.lapack("dgetrs"), fortran.writable(b.mT, a, spare=1), *arguments)
    solution = Array.in_memory((count, n), buffer).mT
    return [elementwise(where, status, math.nan, solution), Array.of(status)]


def _lapack_determinant(x: Array) -> list[Array]:
    """The sign of a determinant, and the logarithm of its magnitude."""
    (buffer, _), n = _lu(x), x.shape[0]
    pivots = diagonal(Array.in_memory(x.shape, buffer))
    sign = prod(elementwise(lambda pivot: (pivot > 0.0) - (pivot < 0.0), pivots)).item()
    for row in range(n):
        sign = where(equal(fortran.integer(buffer, n * n, row), row + 1), sign, -sign)
    return [Array.of(sign), sum_(elementwise(lambda pivot: log(abs(pivot)), pivots))]


def _unfactored(x: Array, operator: Callable[..., Any], *others: Any) -> list[Array]:
    """What torch hands on to a gradient as LU factors and pivots. Zero pivots mark ``x`` itself.

    Some releases factor the transpose of a row-major matrix, and their gradient then expects that.
    """
    probe = torch.ones(2, 2).triu()
    flipped = x.strides == dense_strides(x.shape) and not operator(probe, *others)[1].equal(probe)
    return [x.mT if flipped else x, Array.dense(x.shape[:-1])]


@rule("_linalg_solve_ex")
def solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> list[Array]:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    b = b.unsqueeze(-1) if is_vector else b
    factors, pivots = _unfactored(a, torch.ops.aten._linalg_solve_ex, torch.ones(2))
    solution = lu_solve(a, pivots, b, left)
    status = each_matrix(lambda a: [Array.of(_lu(a)[1])], a)[0]
    return [solution.select(-1, 0) if is_vector else solution, factors, pivots, status]


@rule("linalg_lu_solve")
def lu_solve(a: Array, pivots: Array, b: Array, left: bool = True, adjoint: bool = False) -> Array:
    if any(pivot is not ZERO for pivot in pivots.cells()):
        raise NotCompilable("the operator lu_solve has no native version")
    if not b.size:
        return b
    a, b = a.mT if adjoint == left else a, b if left else b.mT
    solution = each_matrix(_lapack_solve, a, b)[0]
    return solution if left else solution.mT


@rule("linalg_inv_ex")
def inverse(x: Array, check_errors: bool = False) -> list[Array]:
    return each_matrix(_lapack_solve, x, Array.of(np.eye(x.shape[-1])))


@rule("_linalg_slogdet")
def slogdet(x: Array) -> list[Array]:
    return [*each_matrix(_lapack_determinant, x), *_unfactored(x, torch.ops.aten._linalg_det)]


@rule("_linalg_det")
def det(x: Array) -> list[Array]:
    sign, logarithm, *factors = slogdet(x)
    return [elementwise(lambda sign, logarithm: sign * exp(logarithm), sign, logarithm), *factors]


@rule("pyro_samplers::unit_triangular")
def unit_triangular(
    rows: Array, columns: Array, values: Array, used: Array, x: Array, transpose: bool, solve: bool
) -> Array:
    if x.shape != (x.size,) or not rows.size == columns.size == values.size:
        raise ValueError("A sparse matrix needs a vector, and a row and a column for each value.")
    matrix = rows, columns, values, used
    buffers, offsets = zip(
        (fortran.writable(x, *matrix), 0), *map(Array.region, matrix), strict=True
    )
    detail = Triangular(x.size, values.size, offsets, transpose, solve)
    return Array.in_memory(x.shape, Node("triangular", buffers, detail))
