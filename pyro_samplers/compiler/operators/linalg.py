"""Factorisations and solves. Where torch raises for a bad matrix, the result here is NaN."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .. import symbols
from ..arrays import Array, elementwise
from ..elementary import sqrt
from ..nodes import ZERO, Node, where
from . import fortran
from .fortran import Output
from .layout import stack, tril
from .rules import rule

_MAX_UNROLLED = 6  # smaller matrices are spelled out, and a batch of them fills the lanes

Entries = list[list[Array]]  # of a batch of matrices


def _entries(x: Array) -> Entries:
    rows = [x.select(-2, i) for i in range(x.shape[-2])]
    return [[row.select(-1, j) for j in range(x.shape[-1])] for row in rows]


def _less_products(x: Array, lefts: list[Array], rights: list[Array]) -> Array:
    for left, right in zip(lefts, rights, strict=True):
        x = elementwise(lambda x, left, right: x - left * right, x, left, right)
    return x


def _each_matrix(function: Callable[..., list[Array]], *batches: Array) -> list[Array]:
    shape = np.broadcast_shapes(*(batch.shape[:-2] for batch in batches))
    if not shape:
        return function(*batches)
    batches = tuple(batch.expand(shape + batch.shape[-2:]) for batch in batches)
    results = [
        _each_matrix(function, *(batch.select(0, i) for batch in batches)) for i in range(shape[0])
    ]
    return [stack(parts) for parts in zip(*results, strict=True)]


@rule("linalg_cholesky_ex")
def cholesky(x: Array, upper: bool = False, check_errors: bool = False) -> list[Array]:
    x = x.mT if upper else x
    small = x.shape[-1] <= _MAX_UNROLLED
    lower, status = _unrolled_cholesky(x) if small else _each_matrix(_lapack_cholesky, x)
    failed = status.unsqueeze(-1).unsqueeze(-1)
    lower = tril(elementwise(lambda failed, x: where(failed, math.nan, x), failed, lower))
    return [lower.mT if upper else lower, status]


def _unrolled_cholesky(x: Array) -> list[Array]:
    lower, status = _entries(x), Array.dense(x.shape[:-2])
    for j, pivot_row in enumerate(lower):
        pivot = _less_products(pivot_row[j], pivot_row[:j], pivot_row[:j])
        status = elementwise(
            lambda status, pivot, order: where(status | (pivot > 0.0), status, order),
            *(status, pivot, j + 1),
        )
        pivot_row[j] = elementwise(sqrt, pivot)
        for row in lower[j + 1 :]:
            rest = _less_products(row[j], row[:j], pivot_row[:j])
            row[j] = elementwise(lambda rest, root: rest * (1.0 / root), rest, pivot_row[j])
    return [stack([stack(row, -1) for row in lower], -2), status]


def _lapack_cholesky(x: Array) -> list[Array]:
    n = x.shape[0]
    buffer = fortran.writable(x, spare=1)
    buffer = fortran.call(symbols.lapack("dpotrf"), buffer, "U", n, Output(), n, Output(n * n))
    return [Array.in_memory(x.shape, buffer), Array.of(Node("status", (buffer,), n * n))]


@rule("linalg_solve_triangular")
def solve_triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if not left:
        return solve_triangular(a.mT, b.mT, not upper, True, unitriangular).mT
    if a.shape[-1] <= _MAX_UNROLLED:
        return _substitute(a, b, upper, unitriangular)
    return _each_matrix(lambda a, b: [_blas_solve(a, b, upper, unitriangular)], a, b)[0]


def _substitute(a: Array, b: Array, upper: bool, unitriangular: bool) -> Array:
    entries = _entries(a)
    solved: dict[int, Array] = {}
    for i in reversed(range(len(entries))) if upper else range(len(entries)):
        known = [entries[i][j].unsqueeze(-1) for j in solved]
        rest = _less_products(b.select(-2, i), known, list(solved.values()))
        pivot = elementwise(lambda x: ZERO + 1.0 if unitriangular else 1.0 / x, entries[i][i])
        solved[i] = elementwise(lambda rest, pivot: rest * pivot, rest, pivot.unsqueeze(-1))
    return stack([solved[i] for i in sorted(solved)], -2)


def _blas_solve(a: Array, b: Array, upper: bool, unitriangular: bool) -> Array:
    (a, a_flipped), (b, b_flipped) = fortran.untransposed(a), fortran.untransposed(b)
    # Fortran sees the transposes, so it solves from the right unless b came transposed.
    options = "RL"[b_flipped], "UL"[upper != a_flipped], "NT"[a_flipped != b_flipped]
    height, width = b.shape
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
