"""The LLVM loop of a product or a solve with a ``UnitTriangular`` matrix, done in place.

Each entry adds a multiple of one element to another. An index out of range sets ``bad_index``.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ..ir.nodes import Node
from .assembly import Assembly


class Triangular(NamedTuple):
    """The detail of a ``triangular`` node, whose operands are x and the matrix's four fields."""

    size: int
    capacity: int  # of the entries
    offsets: tuple[int, ...]
    transpose: bool
    solve: bool


# Each $name is made unique. "element" loads a double, and "index" one that holds an integer.
_LOOP = """
%$count = index {used}, 0
%$last = sub i64 %$count, 1
%$fits = icmp ule i64 %$count, {capacity}
br i1 %$fits, label %$entry, label %$bad
$entry:
br label %$head
$head:
%$done = phi i64 [0, %$entry], [%$next, %$update]
%$again = icmp ult i64 %$done, %$count
br i1 %$again, label %$test, label %$exit
$test:
%$k = {place}
%$i = index {targets}, %$k
%$j = index {sources}, %$k
%$has_i = icmp ult i64 %$i, {size}
%$has_j = icmp ult i64 %$j, {size}
%$valid = and i1 %$has_i, %$has_j
br i1 %$valid, label %$update, label %$bad
$update:
%$v = element {values}, %$k
%$xi = element {x}, %$i
%$xj = element {x}, %$j
%$term = fmul contract double %$v, %$xj
%$new = {combine} contract double %$xi, %$term
store double %$new, ptr %$xi.at
%$next = add i64 %$done, 1
br label %$head
$bad:
store i64 1, ptr {bad_index}
br label %$exit
$exit:
"""
_ELEMENT = r"\1.at = getelementptr double, ptr \2, i64 \3\n\1 = load double, ptr \1.at"
# A double out of range converts to poison, which freeze makes some integer.
_INDEX = r"\1.real = element \2, \3\n\1.any = fptosi double \1.real to i64\n\1 = freeze i64 \1.any"


def emit_triangular(code: Assembly, node: Node) -> None:
    size, capacity, offsets, transpose, solve = node.detail
    x, rows, columns, values, used = map(code.address, node.args, offsets)
    text = _LOOP.format(
        place="sub i64 %$last, %$done" if transpose == solve else "add i64 %$done, 0",
        targets=columns if transpose else rows,
        sources=rows if transpose else columns,
        combine="fsub" if solve else "fadd",
        x=x,
        values=values,
        used=used,
        size=size,
        capacity=capacity,
        bad_index=code.context_field("bad_index"),
    )
    for macro, expansion in ("index", _INDEX), ("element", _ELEMENT):
        text = re.sub(rf"(\S+) = {macro} (.+), (\S+)$", expansion, text, flags=re.MULTILINE)
    for line in text.replace("$", f"{code.name()[1:]}.").strip().splitlines():
        code.do(line)
