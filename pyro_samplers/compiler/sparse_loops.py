"""The LLVM loops of a product or a solve with a sparse triangular matrix, done in place.

Each index is tested before it is used. The first bad one ends the loops and sets ``bad_index``.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from .assembly import Assembly
from .nodes import Node


class Triangular(NamedTuple):
    """The detail of a ``triangular`` node, whose operands are x, indptr, indices and values."""

    size: int
    capacity: int  # of the indices and the values
    offsets: tuple[int, ...]
    transpose: bool
    solve: bool


# Each $name is made unique. "element" loads a double, and "index" one that holds an integer.
_LOOPS = """
br label %$entry
$entry:
br label %$column
$column:
%$done = phi i64 [0, %$entry], [%$next, %$finish]
%$j = {column}
%$j1 = add i64 %$j, 1
%$start = index {indptr}, %$j
%$end = index {indptr}, %$j1
%$ordered = icmp ult i64 %$start, %$end
%$fits = icmp ule i64 %$end, {capacity}
%$valid = and i1 %$ordered, %$fits
br i1 %$valid, label %$diagonal, label %$bad
$diagonal:
%$top = index {indices}, %$start
%$d = element {values}, %$start
%$xj = element {x}, %$j
%$scale = {scale}
%$scaled = fmul double %$xj, %$scale
%$room = sub i64 {size}, %$j1
%$first = add i64 %$start, 1
%$is_diagonal = icmp eq i64 %$top, %$j
br i1 %$is_diagonal, label %$more, label %$bad
$more:
%$k = phi i64 [%$first, %$diagonal], [%$k1, %$update]
%$sum = phi double [0.0, %$diagonal], [%$sum1, %$update]
%$inside = icmp ult i64 %$k, %$end
br i1 %$inside, label %$test, label %$finish
$test:
%$i = index {indices}, %$k
%$distance = sub i64 %$i, %$j1
%$is_below = icmp ult i64 %$distance, %$room
br i1 %$is_below, label %$update, label %$bad
$update:
%$v = element {values}, %$k
%$xi = element {x}, %$i
{update}
%$k1 = add i64 %$k, 1
br label %$more
$finish:
{finish}
store double %$result, ptr %$xj.at
%$next = add i64 %$done, 1
%$again = icmp ult i64 %$next, {size}
br i1 %$again, label %$column, label %$exit
$bad:
store i64 1, ptr {bad_index}
br label %$exit
$exit:
"""
_DOT = """%$term = fmul contract double %$v, %$xi
%$sum1 = fadd contract double %$sum, %$term"""
_AXPY = """%$term = fmul contract double %$v, {factor}
%$new = {combine} contract double %$xi, %$term
store double %$new, ptr %$xi.at
%$sum1 = bitcast double %$sum to double"""
_ELEMENT = r"\1.at = getelementptr double, ptr \2, i64 \3\n\1 = load double, ptr \1.at"
# A double out of range converts to poison, which freeze makes some integer.
_INDEX = r"\1.real = element \2, \3\n\1.any = fptosi double \1.real to i64\n\1 = freeze i64 \1.any"


def emit_triangular(code: Assembly, node: Node) -> None:
    size, capacity, offsets, transpose, solve = node.detail
    names = "x", "indptr", "indices", "values"
    addresses = dict(zip(names, map(code.address, node.args, offsets), strict=True))
    if not transpose:
        factor, combine = ("%$scaled", "fsub") if solve else ("%$xj", "fadd")
        update = _AXPY.format(factor=factor, combine=combine)
        finish = "%$result = bitcast double %$scaled to double"
    elif solve:
        update = _DOT
        finish = "%$rest = fsub double %$xj, %$sum\n%$result = fmul double %$rest, %$scale"
    else:
        update, finish = _DOT, "%$result = fadd double %$scaled, %$sum"
    text = _LOOPS.format(
        column=f"sub i64 {size - 1}, %$done" if transpose == solve else "add i64 %$done, 0",
        scale="fdiv double 1.0, %$d" if solve else "bitcast double %$d to double",
        update=update,
        finish=finish,
        size=size,
        capacity=capacity,
        bad_index=code.context_field("bad_index"),
        **addresses,
    )
    for macro, expansion in ("index", _INDEX), ("element", _ELEMENT):
        text = re.sub(rf"(\S+) = {macro} (.+), (\S+)$", expansion, text, flags=re.MULTILINE)
    for line in text.replace("$", f"{code.name()[1:]}.").strip().splitlines():
        code.do(line)
