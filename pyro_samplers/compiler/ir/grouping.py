"""Rearranges the rows of a loop that only accumulates, so that each lane stays within one group.

A group is the rows that share an index. What depends only on the group is then computed once for
it, and its scatter-adds are summed in a register. The layout is sliced ELLPACK: groups are sorted
by size, and each slice of them is padded to its longest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .elementary import log1p
from .memory import IDENTITIES, LANES
from .nodes import Known, Node, apply, data_times, where
from .schedule import LoopNest, combiner, in_order
from .sufficient import Rows, bits_of, fewest_rows, ranges

_LEAST_ROWS = 256
_MOST_INDICES_TRIED = 8
_COSTS = {"gather": 8, "scatter": 8, "div": 4, "column": 0}
_WORTH_GROUPING = 7  # the saving for each row that pays for the padding and its mask


class GroupedLoop(NamedTuple):
    """A loop over slices of groups around a loop over their rows."""

    sinks: dict[Node, Node]  # each new one, with the one that it stands for
    group_columns: set[Node]  # these have an entry for each group, and the others for each row
    bounds: np.ndarray  # where each slice's rows start, and where the last end


def grouped(nest: LoopNest) -> list[GroupedLoop | LoopNest]:
    """Loops for the same sinks, on rearranged and perhaps fewer rows where that is faster."""
    if len(nest.domain) > 1 or nest.domain[0] < _LEAST_ROWS:
        return [nest]
    nodes, loops = in_order(nest.sinks), list[GroupedLoop | LoopNest]()
    rows = _rows(nodes)
    if not rows or rows.weights is None:  # a part may still merge, as lgamma(r + y) does
        parts, merged = _unrelated_parts(nodes), set[Node]()
        for sinks in parts if len(parts) > 1 else ():
            if (own := _rows(part := in_order(sinks))) and own.weights is not None:
                loops.append(_rearranged(part, own, *_best_groups(part, own)))
                merged.update(sinks)
        if merged:
            rest = [sink for sink in nest.sinks if sink not in merged]
            return loops + (grouped(nest._replace(sinks=rest)) if rest else [])
    if not rows:
        return [nest]
    labels, constant = _best_groups(nodes, rows)
    pays = constant or rows.weights is not None
    return [_rearranged(nodes, rows, labels, constant) if pays else nest]


def _rows(nodes: Sequence[Node]) -> Rows | None:
    """The fewest rows for some sinks and what they need, if the order of rows is free."""
    ops = {node.op for node in nodes}
    if "column" not in ops or ops & {"load", "running", "store"}:
        return None
    combiners = {combiner(node) for node in nodes if not node.domain}
    return fewest_rows(nodes) if combiners <= {"add", "log1p", "max", "min"} else None


def _unrelated_parts(nodes: Sequence[Node]) -> list[list[Node]]:
    """The sinks, in parts that share no arithmetic."""
    parents = {node: node for node in nodes if node.op != "column"}

    def root(node: Node) -> Node:
        while parents[node] is not node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for node in parents:
        for arg in node.args:
            if arg in parents:
                parents[root(arg)] = node
    parts = defaultdict(list)
    for node in nodes:
        if not node.domain:
            parts[root(node)].append(node)
    return list(parts.values())


def _rearranged(
    nodes: Sequence[Node], rows: Rows, labels: np.ndarray, constant: list[Node]
) -> GroupedLoop:
    order, is_real, bounds = _slices(labels)
    leaders = order[bounds[:-1, None] + np.arange(LANES)].ravel()
    copies = {
        node: _column(values[leaders if node in constant else order])
        for node, values in rows.columns.items()
    }
    weights = _column(is_real * (1.0 if rows.weights is None else rows.weights[order]))
    for node in nodes:
        if node.op != "column":
            args = tuple([copies.get(arg, arg) for arg in node.args])
            copies[node] = Node(node.op, args, node.detail, node.domain)
    has_repeats = rows.weights is not None
    sinks = {_weighted(copies[n], weights, has_repeats): n for n in nodes if not n.domain}
    return GroupedLoop(sinks, {copies[node] for node in constant}, bounds)


def invariants(nodes: Iterable[Node], columns: Collection[Node]) -> set[Node]:
    """The nodes that depend on no other columns than these, and the scatters by such an index."""
    found = set(columns)
    for node in nodes:
        args = node.args[-1:] if node.op == "scatter" else node.args
        if node.op not in ("column", "reduce") and all(x in found or not x.domain for x in args):
            found.add(node)
    return found


def _column(values: np.ndarray) -> Node:
    return Node("column", (), Known(values), values.shape)


def _best_groups(nodes: Sequence[Node], rows: Rows) -> tuple[np.ndarray, list[Node]]:
    """Each row's group by the index that saves the most, and the columns constant in a group."""
    count = len(next(iter(rows.columns.values())))
    best, most = (np.zeros(count, np.int64), list[Node]()), float(_WORTH_GROUPING)
    indices = dict.fromkeys(node.args[-1] for node in nodes if node.op in ("gather", "scatter"))
    for index in [node for node in indices if node.op == "column"][:_MOST_INDICES_TRIED]:
        labels = rows.columns[index].astype(np.int64)
        members = np.empty(labels.max() + 1, np.int64)
        members[labels] = np.arange(count)
        peers = members[labels]  # one row stands for each group
        constant = [node for node, values in rows.columns.items() if _is_equal_at(values, peers)]
        cost = sum(_COSTS.get(node.op, 1) for node in invariants(nodes, constant))
        saving = cost * np.count_nonzero(peers != np.arange(count)) / count
        if saving > most:
            best, most = (labels, constant), saving
    return best


def _is_equal_at(values: np.ndarray, places: np.ndarray) -> bool:
    bits = bits_of(values)
    return all((bits[places[:end]] == bits[:end]).all() for end in (64, None))


def _slices(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row at each place of the layout, whether it is no padding, and the slices' bounds.

    Long groups are cut into pieces, so that a few groups also fill the lanes.
    """
    sizes = np.bincount(labels)
    pieces = -(-sizes // (math.isqrt(len(labels)) // 2 + 1))
    ranks = ranges(np.zeros_like(pieces), pieces)
    sizes = (sizes.repeat(pieces) + ranks) // pieces.repeat(pieces)
    longest_first = np.argsort(-sizes, kind="stable")
    padding = 0, -len(sizes) % LANES
    starts = np.pad((sizes.cumsum() - sizes)[longest_first], padding).reshape(-1, LANES)
    sizes = np.pad(sizes[longest_first], padding).reshape(-1, LANES)
    widths = sizes[:, 0]
    steps = ranges(np.zeros_like(widths), widths)[:, None]
    starts, sizes = starts.repeat(widths, 0), sizes.repeat(widths, 0)
    # Lanes start at different rows, or in a full table they would all add to the same element.
    places = starts + (steps + np.arange(LANES) * sizes // LANES) % np.maximum(sizes, 1)
    order = np.argsort(labels.astype(np.min_scalar_type(labels.max())), kind="stable")
    return order[places].ravel(), (steps < sizes).ravel(), LANES * np.append(0, widths.cumsum())


def _weighted(sink: Node, weights: Node, has_repeats: bool) -> Node:
    """A sink that takes each row as often as its weight says. Padding has a weight of zero."""
    place, combine = int(sink.op == "scatter"), combiner(sink)
    args, detail = list(sink.args), sink.detail
    if has_repeats and combine == "log1p":
        args[0], combine, detail = log1p(args[0]), "add", "add"

    def weigh(value: Node) -> Node:
        if combine == "add" and (pair := data_times(value)):  # many share a residual, and its mask
            return apply("mul", pair[0], weigh(pair[1]))
        value = apply("mul", weights, value) if has_repeats and combine == "add" else value
        return where(weights > 0.0, value, IDENTITIES[combine])

    args[place] = weigh(args[place])
    return Node(sink.op, tuple(args), detail)
