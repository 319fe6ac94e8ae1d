"""Fewer rows of data, with weights, that give a loop the same sums.

Equal rows become one. Rows that differ only in k columns of a least-squares term become k + 1 sigma
points with the same count, mean and covariance, which is all that a quadratic can tell.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .nodes import Node, column_values

_LEAST_SHRINKAGE = 2  # weights cost a little, and take the logarithm of a product apart
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # odd, with its bits well spread
_MAX_MAGNITUDE = 1e100  # the squares of larger data might overflow


class Rows(NamedTuple):
    """The values of each data column, and how many times each row counts if not once."""

    columns: dict[Node, np.ndarray]
    weights: np.ndarray | None = None


def fewest_rows(nodes: Sequence[Node]) -> Rows:
    """The rows for a loop whose sinks only accumulate. Its nodes come in order."""
    columns = {node: node.detail.stored for node in nodes if node.op == "column"}
    quadratic = _quadratic_columns(nodes)
    keys = [values for node, values in columns.items() if node not in quadratic]
    count = len(next(iter(columns.values())))
    order, starts = _equal_rows(keys, count)
    sizes, points = np.diff(starts, append=count), len(quadratic) + 1
    kept = np.minimum(sizes, points)
    if _LEAST_SHRINKAGE * kept.sum() > count:
        return Rows(columns)
    chosen = order[ranges(starts, kept)]
    result = {node: values[chosen].astype(np.float64) for node, values in columns.items()}
    weights, large = np.ones(len(chosen)), sizes > points
    places = (kept.cumsum() - kept)[large] + np.arange(points)[:, None]
    weights[places] = (sizes[large] + np.arange(points)[:, None]) // points
    if quadratic:
        members = order[ranges(starts[large], sizes[large])]
        data = np.array([columns[node][members] for node in quadratic], np.float64)
        for node, values in zip(quadratic, _sigma_points(data, weights[places]), strict=True):
            result[node][places] = values
    return Rows(result, weights)


def bits_of(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The integers of each range, one range after another."""
    return np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)


def _equal_rows(keys: list[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """An order in which equal rows are neighbours, and where each run of them starts.

    It leaves every row apart once too few can be equal.
    """
    hashes, bits = np.zeros(count, np.uint64), [bits_of(key) for key in keys]
    for seen, key in enumerate(bits, 1):
        key = key.astype(np.uint64, copy=False)
        hashes = (hashes ^ key ^ (key >> np.uint64(32))) * _MIXER
        hashes ^= hashes >> np.uint64(29)
        is_tested = seen.bit_count() == 1 or seen == len(bits)
        if is_tested and _LEAST_SHRINKAGE * np.count_nonzero(np.diff(np.sort(hashes))) > count:
            return np.arange(count), np.arange(count)
    order, differs = np.argsort(hashes), np.arange(count) == 0
    for key in bits:  # so that a collision of hashes merges nothing
        differs[1:] |= np.diff(key[order]) != 0
    return order, np.flatnonzero(differs)


def _quadratic_columns(nodes: Sequence[Node]) -> list[Node]:
    """The columns that lie under a square, and in which each sink is at most quadratic.

    A sink that has only whole numbers of those may be a count, which must stay exact.
    """
    under: dict[Node, set[Node]] = {}  # the columns in which a node is a polynomial
    squared, excluded = set[Node](), set[Node]()
    for node in nodes:
        terms = _terms(node)
        under[node] = {node} if node.op == "column" else set()
        for place, arg in enumerate(node.args):
            (under[node] if place in terms else excluded).update(under.get(arg, ()))
        if node.op == "mul" and node.args[0] is node.args[1]:
            squared |= under[node]
    free = {node for node in squared - excluded if abs(column_values(node)).max() < _MAX_MAGNITUDE}
    fractional = {
        node for node in free if (column_values(node) != column_values(node).round()).any()
    }
    degrees: dict[Node, int] = {}
    for node in nodes if free else ():
        parts = [degrees.get(node.args[place], 0) for place in _terms(node)]
        degrees[node] = sum(parts) if node.op == "mul" else max(parts, default=int(node in free))
        if not node.domain and (degrees[node] > 2 or not under[node] & fractional):
            free -= under[node]
    return [node for node in nodes if node in free]


def _terms(node: Node) -> tuple[int, ...]:
    """The places of the operands in which a node is linear."""
    if node.op == "fence":
        return (0,)
    if node.op == "reduce":
        return (0,) if node.detail == "add" else ()
    places = {"add": (0, 1), "sub": (0, 1), "mul": (0, 1), "div": (0,), "select": (1, 2)}
    return (1,) if node.op == "scatter" else places.get(node.op, ())


def _sigma_points(data: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Points by column, number and group, with the weighted moments of each group's data.

    ``data`` has the groups side by side, and is overwritten. The weights of a group add up to its
    size. The points come from R in the centred data's QR factorisation, so nothing cancels.
    """
    sizes = weights.sum(0).astype(np.int64)
    starts, triangle = sizes.cumsum() - sizes, np.zeros((len(data), *weights.shape))
    means = np.add.reduceat(data, starts, 1) / sizes
    data -= means.repeat(sizes, 1)
    for rank, vector in enumerate(data):  # modified Gram-Schmidt, in all groups at once
        norms = np.sqrt(np.add.reduceat(vector * vector, starts))
        unit = vector / np.where(norms > 0, norms, 1.0).repeat(sizes)
        triangle[rank:, rank + 1] = np.add.reduceat(data[rank:] * unit, starts, 1)
        data[rank + 1 :] -= triangle[rank + 1 :, rank + 1].repeat(sizes, 1) * unit
    # The Householder reflection that takes the first axis to the roots of the weights' shares.
    normal = np.sqrt(weights / sizes)
    normal[0] += 1
    reflected = triangle - normal * (triangle * normal).sum(1, keepdims=True) / normal[0]
    return means[:, None] + reflected / np.sqrt(weights)
