"""Sums over a loop, with whatever depends on the data alone summed once, at compile time.

A sum of squares of terms that are linear in the data, as in every Gaussian regression, then costs
the same for any number of rows. A sum of logarithms becomes the logarithm of a product.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from .elementary import Logarithm
from .memory import data_behind
from .nodes import BLOCK_ROWS, ONE, ZERO, Node, apply, column, column_values, factor, shared, where

Linear = dict[Node, Node]  # data column, or ONE -> its scalar coefficient

_MAX_SPLITS = 6  # each split of a sum may cost the loop a register
_MAX_DEPTH = 6  # of the search for logarithms
_CHAIN = 6  # longer ones would leave the processor waiting
_MAX_TERMS = 256
_TERMS_FOR_LANES = 12  # shorter forms are faster as scalars
_ROWS_FOR_ONE_LOGARITHM = 64
_ROWS_PER_TERM = 4  # with fewer rows the plain loop is as fast


class _Shortened(NamedTuple):
    """A linear form Xc as Rc, the weights of the rows, and each column of X with that of R."""

    form: Node
    weights: np.ndarray
    columns: list[tuple[Node, Node]]


_shortened: WeakKeyDictionary[Node, _Shortened] = WeakKeyDictionary()


def total(node: Node, rows: int, splits: int = _MAX_SPLITS) -> Node:
    """The sum of a node over a loop of ``rows`` passes."""
    scale, part = factor(node)
    if part is ONE:
        return scale * rows
    if part.op in ("add", "sub") and splits:
        left, right = (total(arg, rows, splits - 1) for arg in part.args)
        # Terms of one value may cancel in each row, as a logit does with its softplus. Apart, their
        # totals could be so large as to hide all else.
        common = _in_common(part.args[0], part.args[1], rows)
        if not common or common.isdisjoint(_under(left, right)):
            return scale * (left + right if part.op == "add" else left - right)
    if part.op == "select" and not part.args[0].domain and splits:
        branches = (total(arg, rows, splits - 1) for arg in part.args[1:])
        return scale * where(part.args[0], *branches)
    rest, logarithms = _logarithms(part) if rows >= _ROWS_FOR_ONE_LOGARITHM else (part, [])
    if logarithms:
        products = [shared("reduce", (excess,), "log1p") * times for times, excess in logarithms]
        return scale * (_plain_total(rest, rows) + add_all(products))
    return scale * _plain_total(part, rows)


def _in_common(left: Node, right: Node, rows: int) -> set[Node]:
    """The values that two terms are both computed from, other than a mere weight on both."""
    first, second = (set(_factors(factor(term)[1], rows)[1]) for term in (left, right))
    weights = first & second
    if not weights or first == second:
        return _under(left) & _under(right)
    ours, theirs = _under(*first - weights), _under(*second - weights)
    return ours & theirs | weights & (ours | theirs)


def _under(*nodes: Node) -> set[Node]:
    """The values that are read or computed for each row on the way to the nodes."""
    seen, pending = set(nodes), list(nodes)
    for node in pending:
        is_followed = node.domain or node.op in ("add", "sub", "mul", "reduce", "select")
        new = set(node.args) - seen if is_followed and node.op not in ("load", "gather") else ()
        seen.update(new)
        pending += new
    return {node for node in seen if node.domain}


def _unfused(node: Node) -> Node:
    """A sum whose terms are rounded before they are added, so that equal ones cancel exactly."""
    if not node.domain or node.op not in ("add", "sub"):
        return node
    terms = (apply("fence", x) if x.op == "mul" and x.domain else _unfused(x) for x in node.args)
    return apply(node.op, *terms)


def _plain_total(node: Node, rows: int) -> Node:
    scale, part = factor(node)
    if part is ONE:
        return scale * rows
    with np.errstate(all="ignore"):
        folded = _fold(part, rows)
    return scale * (folded or shared("reduce", (_unfused(part),), "add"))


def add_all(nodes: Iterable[Node]) -> Node:
    """Add nodes in pairs, so that the additions need not wait for one another.

    Products in a loop are first added in short chains, where each is one fused multiply-add.
    """
    terms = list(nodes) or [ZERO]
    if len(terms) > _CHAIN and all(term.op == "mul" and term.domain for term in terms):
        terms = [sum(terms[i : i + _CHAIN], ZERO) for i in range(0, len(terms), _CHAIN)]
    while len(terms) > 1:
        pairs = zip(terms[::2], [*terms[1::2], ZERO], strict=False)
        terms = [left + right for left, right in pairs]
    return terms[0]


def _logarithms(node: Node, depth: int = _MAX_DEPTH) -> tuple[Node, list[tuple[float, Node]]]:
    """Split a node into a rest and terms c·log(1 + excess), as pairs of c and the excess.

    It looks through sums, masks, and factors that are constant or data of zeros and ones.
    """
    if isinstance(node.detail, Logarithm) and node.domain:
        rest, more = _logarithms(node.detail.rest, depth)
        return rest, [(1.0, node.detail.excess), *more]
    if not node.domain or not depth or node.op not in ("add", "sub", "select", "mul"):
        return node, []
    if node.op == "mul":
        for weight, other in node.args, node.args[::-1]:
            known = data_behind(weight)
            rest, terms = (other, []) if known is None else _logarithms(other, depth - 1)
            if terms and not weight.domain and math.isfinite(weight.detail):
                return weight * rest, [(c * weight.detail, excess) for c, excess in terms]
            if terms and known is not None and ((known == 0) | (known == 1)).all():
                return weight * rest, [(c, weight * excess) for c, excess in terms]
        return node, []
    (left, first), (right, second) = (_logarithms(arg, depth - 1) for arg in node.args[-2:])
    if node.op == "select" and [c for c, _ in first] == [c for c, _ in second]:
        pairs = zip(first, second, strict=True)
        first, second = [(c, where(node.args[0], x, y)) for (c, x), (_, y) in pairs], []
    elif node.op == "select":
        first = [(c, where(node.args[0], excess, 0.0)) for c, excess in first]
        second = [(c, where(node.args[0], 0.0, excess)) for c, excess in second]
    elif node.op == "sub":
        second = [(-c, excess) for c, excess in second]
    if not 0 < len(first + second) <= _MAX_SPLITS:
        return node, []
    return apply(node.op, *node.args[:-2], left, right), first + second


def _fold(node: Node, rows: int) -> Node | None:
    """The sum of data times one linear form or its square, if that is what the node is."""
    weights, forms = _factors(node, rows)
    if not forms:
        return ONE * float(weights.sum())
    if len(forms) == 1 and (known := _shortened.get(forms[0])):  # as in the square's gradient
        for term, short_column in known.columns:
            if all(
                np.array_equal(known.weights[part] * _values(term, part), weights[part])
                for part in (slice(1), slice(None))
            ):
                return _short_total(known.form * short_column, len(known.columns))
    form = _linear(forms[0]) if forms in ([forms[0]], [forms[0]] * 2) else None
    if form is None or len(form) * _ROWS_PER_TERM > rows:
        return None
    if len(forms) == 1:
        sums = [float(weights.sum() if t is ONE else weights @ column_values(t)) for t in form]
        if not np.isfinite(sums).all():
            return None
        return add_all(c * value for c, value in zip(form.values(), sums, strict=True))
    # |Xc|² = |Rc|² for X = QR. Unlike c'X'Xc, it does not cancel where the fit is close.
    triangle = np.empty((0, len(form)))
    for part in [slice(start, start + BLOCK_ROWS) for start in range(0, rows, BLOCK_ROWS)]:
        roots = np.sqrt(weights[part])
        scaled = np.array([roots * _values(term, part) for term in form])
        if not np.isfinite(scaled).all():
            return None
        triangle = np.asarray(np.linalg.qr(np.vstack([triangle, scaled.T]), mode="r"))
    columns = [column(r) for r in triangle.T]
    short = add_all(c * r for c, r in zip(form.values(), columns, strict=True))
    if len(form) >= _TERMS_FOR_LANES and short.domain:
        _shortened[forms[0]] = _Shortened(short, weights, list(zip(form, columns, strict=True)))
    return _short_total(short * short, len(form))


def _values(term: Node, rows: slice) -> np.ndarray | float:
    return 1.0 if term is ONE else np.asarray(term.detail.stored[rows], np.float64)


def _short_total(node: Node, rows: int) -> Node:
    scale, part = factor(node)
    return scale * (rows if part is ONE else shared("reduce", (part,), "add"))


def _factors(node: Node, rows: int) -> tuple[np.ndarray, list[Node]]:
    """Split a product into its data and its other factors, giving up past two of those."""
    weights, forms, pending = np.ones(rows), list[Node](), [node]
    while pending and len(forms) + len(pending) <= 8:
        node = pending.pop()
        if node.op == "column":
            weights = weights * column_values(node)
        elif node.op == "mul" and node.args[0].domain:
            pending += node.args
        elif node.op == "div" and node.args[1].op == "column":
            weights = weights / column_values(node.args[1])
            pending += [node.args[0]] if node.args[0] is not ONE else []
        else:
            forms.append(node)
    return weights, forms + pending


def _linear(node: Node) -> Linear | None:
    """The node as a combination of data columns, if it is a small one."""
    form: Linear = {}
    pending = [(ONE, node)]
    for _ in range(4 * _MAX_TERMS):
        if not pending:
            return form
        coefficient, node = pending.pop()
        scale, part = factor(node)
        coefficient = coefficient * scale
        if part is ONE or part.op == "column":
            form[part] = form.get(part, ZERO) + coefficient
        elif part.op in ("add", "sub"):
            right = coefficient if part.op == "add" else -coefficient
            pending += [(right, part.args[1]), (coefficient, part.args[0])]
        else:
            return None
    return None
