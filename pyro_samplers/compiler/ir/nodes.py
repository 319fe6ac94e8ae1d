"""The expression graph that a recording is lowered to.

Every value is a double; truths are 0 and 1. A node is either a scalar or varies over a *domain*,
the extents of a loop nest. Equal expressions are the same node, so they are computed once.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

Domain = tuple[int, ...]

BLOCK_ROWS = 2**14  # long data are worked on so many at a time, to save memory

_order = itertools.count()
_shared: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_FOLDS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "abs": abs,
}


class Node:
    """One operation. ``depth`` counts the ``repeat`` loops that it cannot be moved out of."""

    __slots__ = ("op", "args", "detail", "domain", "depth", "order", "__weakref__")

    def __init__(
        self,
        op: str,
        args: tuple[Node, ...] = (),
        detail: Any = None,
        domain: Domain = (),
        depth: int = 0,
    ) -> None:
        self.op, self.args, self.detail, self.domain = op, args, detail, domain
        for arg in args:
            if arg.depth > depth:
                depth = arg.depth
        self.depth: int = depth
        self.order = next(_order)

    def __add__(self, other: Operand) -> Node:
        return _add(self, number(other))

    def __sub__(self, other: Operand) -> Node:
        other = number(other)
        return self if other is ZERO else apply("sub", self, other)

    def __mul__(self, other: Operand) -> Node:
        return _multiply(self, number(other))

    def __truediv__(self, other: Operand) -> Node:
        return _divide(self, number(other))

    def __rsub__(self, other: float) -> Node:
        return number(other) - self

    def __rtruediv__(self, other: float) -> Node:
        return number(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Node:
        return self * -1.0

    def __abs__(self) -> Node:
        negated = self.op == "mul" and self.args[0] is number(-1.0)
        return apply("abs", self.args[1] if negated else self)

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)

    def __and__(self, other: Node) -> Node:
        return _logical("and", self, other, neutral=ONE)

    def __or__(self, other: Node) -> Node:
        return _logical("or", self, other, neutral=ZERO)

    def __invert__(self) -> Node:
        return apply("not", self) if self.op != "constant" else number(not self.detail)


Operand = Node | float


def shared(op: str, args: tuple[Node, ...], detail: Any = None, domain: Domain = ()) -> Node:
    """The one node for a pure operation."""
    key = (op, detail, domain, *[arg.order for arg in args])
    node = _shared.get(key)
    if node is None:
        node = _shared[key] = Node(op, args, detail, domain)
    return node


def number(value: Operand) -> Node:
    if isinstance(value, Node):
        return value
    value = float(value)
    key = value.hex()  # tells -0.0 from 0.0, and makes NaN equal to itself
    node = _shared.get(key)
    if node is None:
        node = _shared[key] = Node("constant", detail=value)
    return node


ZERO, ONE = number(0.0), number(1.0)


class Known:
    """The detail of a column or a table: float32 or float64 data, compared by value and not copied.

    Arithmetic goes through ``doubles``, so that it is never done in float32.
    """

    def __init__(self, stored: np.ndarray) -> None:
        self.stored = stored if stored.dtype == np.float32 else np.asarray(stored, np.float64)
        self._hash = hash(tuple(map(hash, self._blocks())))

    def doubles(self) -> np.ndarray:
        return np.asarray(self.stored, np.float64)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Known) or len(self.stored) != len(other.stored):
            return False
        return all(map(operator.eq, self._blocks(), other._blocks()))

    def _blocks(self) -> Iterator[bytes]:
        for start in range(0, len(self.stored), BLOCK_ROWS):
            yield self.stored[start : start + BLOCK_ROWS].astype(np.float64).tobytes()


def column(values: np.ndarray) -> Node:
    """Data that vary along one loop."""
    if values[0] == values[-1] and (values == values[0]).all():
        return number(values[0])
    return shared("column", (), Known(values), (len(values),))


def column_values(node: Node) -> np.ndarray:
    return node.detail.doubles()


def apply(op: str, *operands: Operand, detail: Any = None) -> Node:
    """An element-wise operation. Its operands are scalars or share one domain."""
    args = tuple([number(operand) for operand in operands])
    if op in _FOLDS and all([arg.op == "constant" for arg in args]):
        return number(_FOLDS[op](*[arg.detail for arg in args]))  # type: ignore[operator]
    return shared(op, args, detail, max([arg.domain for arg in args]))


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    if_true, if_false = number(if_true), number(if_false)
    if condition.op == "constant":
        return if_true if condition.detail else if_false
    return if_true if if_true is if_false else apply("select", condition, if_true, if_false)


def equal(left: Operand, right: Operand) -> Node:
    return apply("eq", left, right)


def unequal(left: Operand, right: Operand) -> Node:
    return apply("ne", left, right)


def is_truth(node: Node) -> bool:
    return node.op in ("lt", "le", "eq", "ne", "and", "or", "not") or node in (ZERO, ONE)


def truth(node: Node) -> Node:
    return node if is_truth(node) else unequal(node, 0.0)


def is_nan(node: Node) -> Node:
    return unequal(node, node)


def maximum(left: Node, right: Operand) -> Node:
    """The larger of two nodes. It is NaN if either is, as in torch."""
    return where((left < right) | is_nan(number(right)), right, left)


def minimum(left: Node, right: Operand) -> Node:
    return where((left > right) | is_nan(number(right)), right, left)


def factor(node: Node) -> tuple[Node, Node]:
    """Split a node into a scalar and a part that varies, either of which may be one."""
    if not node.domain:
        return node, ONE
    if node.op == "mul" and not node.args[0].domain:
        return node.args[0], node.args[1]
    return ONE, node


def data_times(node: Node) -> tuple[Node, Node] | None:
    """The factors of a product, if one is finite data and so keeps a zero of the other."""
    for data, other in (node.args, node.args[::-1]) if node.op == "mul" else ():
        if data.op == "column" and np.isfinite(column_values(data)).all():
            return data, other
    return None


def _logical(op: str, left: Node, right: Node, neutral: Node) -> Node:
    for known, other in ((left, right), (right, left)):
        if known.op == "constant":
            return truth(other) if truth(known) is neutral else truth(known)
    return apply(op, left, right)


def _add(left: Node, right: Node) -> Node:
    if left is ZERO or right is ZERO:
        return right if left is ZERO else left
    if left.domain and right.domain:
        (left_scale, left_part), (right_scale, right_part) = factor(left), factor(right)
        if left_part is right_part and left_scale is right_scale:
            return (left_scale + right_scale) * left_part
    return apply("add", left, right)


def _multiply(left: Node, right: Node) -> Node:
    """The product of two nodes.

    Scalars move to the front of a product, from where they can leave a sum and its loop.
    """
    if not left.domain and not right.domain:
        return _product(left, right)
    (left_scale, left_part), (right_scale, right_part) = factor(left), factor(right)
    return _product(_product(left_scale, right_scale), _product(left_part, right_part))


def _product(left: Node, right: Node) -> Node:
    if left is ONE or right is ONE:
        return right if left is ONE else left
    return apply("mul", left, right)


def _divide(left: Node, right: Node) -> Node:
    if right.op == "constant" and 1e-300 < abs(right.detail) < 1e300:
        exact = math.frexp(abs(right.detail))[0] == 0.5
        if exact or left is ONE:
            return left * (1.0 / right.detail)
    if not left.domain and not right.domain:
        return apply("div", left, right)
    (left_scale, left_part), (right_scale, right_part) = factor(left), factor(right)
    part = left_part if right_part is ONE else apply("div", left_part, right_part)
    return _product(left_scale / right_scale, part)
