"""Sorting and searching, by comparing all pairs: many comparisons, but no branch."""

from __future__ import annotations

from typing import Any

from ..ir.arrays import Array, elementwise
from ..ir.nodes import Node, is_nan, where
from ..trace.tape import NotCompilable
from .indexing import gather, scatter
from .reductions import positions_along, sum_
from .rules import Effects, rule

_MAX_LENGTH = 2000


def _precedes(x: Node, y: Node) -> Node:
    """Whether one value sorts before another. NaN counts as the largest."""
    return (x < y) | (is_nan(y) & ~is_nan(x))


def _check_length(length: int) -> None:
    if length > _MAX_LENGTH:
        raise NotCompilable(f"it sorts or searches more than {_MAX_LENGTH:,} values")


@rule("sort", effects=True)
def sort(
    effects: Effects, x: Array, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Array]:
    def comes_first(x: Node, y: Node, i: Node, j: Node) -> Node:
        x, y = (y, x) if descending else (x, y)
        return where(i < j, ~_precedes(y, x), _precedes(x, y))

    if not x.ndim:
        return [x, Array.dense(())]
    dim %= x.ndim
    _check_length(x.shape[dim])
    positions = positions_along(x, dim).expand(x.shape)
    pairs = [array.unsqueeze(axis) for array in (x, positions) for axis in (dim + 1, dim)]
    ranks = sum_(elementwise(comes_first, *pairs), dim)
    order = scatter(effects, Array.dense(x.shape), dim, ranks, positions)
    return [gather(effects, x, dim, order), order]


@rule("topk", effects=True)
def topk(
    effects: Effects, x: Array, k: int, dim: int = -1, largest: bool = True, ordered: bool = True
) -> list[Array]:
    if not ordered:
        raise NotCompilable("topk with sorted=False has no native version")
    return [part.narrow(dim, 0, k) if x.ndim else part for part in sort(effects, x, dim, largest)]


@rule("searchsorted")
def searchsorted(
    edges: Array, x: Any, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Array:
    def passed(edge: Node, x: Node) -> Node:
        return ~(edge > x) if right or side == "right" else ~(edge >= x)

    _check_length(edges.shape[-1])
    edges = edges.unsqueeze(-2) if edges.ndim > 1 else edges
    return sum_(elementwise(passed, edges, Array.of(x).unsqueeze(-1)), -1)


@rule("bucketize")
def bucketize(x: Any, edges: Array, **options: Any) -> Array:
    return searchsorted(edges, x, **options)
