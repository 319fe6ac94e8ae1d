"""Large calls of BLAS, cut into panels for spare threads."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from . import symbols
from .machine import MachineCode, machine_code
from .symbols import Symbol
from .threads import HAS_THREADS, MOST_PANELS, SHARE

_LEAST_WIDTH = 64  # each panel copies the operand that all share
_LEAST_WORK = 2**22  # multiplications, which take several times as long as starting a thread
_VECTOR_COST = 8  # of a multiplication in dgemv, which waits for memory


def in_panels(routine: Symbol, arguments: Sequence[Any]) -> tuple[Symbol, bytes] | None:
    """The function that makes a large call in panels, and the plan that it takes first."""
    name = routine.rpartition(".")[2]
    if name not in _CUTS or not HAS_THREADS:
        return None
    work, place, strides = _CUTS[name][1](*arguments)
    extent = arguments[place]
    most = min(extent // _LEAST_WIDTH, work // _LEAST_WORK, MOST_PANELS)
    if most < 2:
        return None
    panels = 1 << most.bit_length() - 1
    width = -(-extent // (8 * panels)) * 8
    # The panels, the extent and a panel's part of it, its place, and the strides.
    plan = [-(-extent // width), extent, width, place]
    plan += [strides.get(i, 0) for i in range(len(arguments))]
    return f"@extern.panels.{name}", np.array(plan, np.int64).tobytes()


#: A call's work, the place of the argument that is cut, and by place the strides of the pointers.
_Cut = tuple[int, int, dict[int, int]]


def _cut_gemm(*arguments: Any) -> _Cut:
    a_form, b_form, m, n, k, _, _, lda, _, ldb, _, _, ldc = arguments
    if n >= m:
        return m * n * k, 3, {8: ldb if b_form == "N" else 1, 11: ldc}
    return m * n * k, 2, {6: 1 if a_form == "N" else lda, 11: 1}


def _cut_trsm(*arguments: Any) -> _Cut:
    side, _, _, _, m, n, *_, ldb = arguments
    return (m * m * n, 5, {9: ldb}) if side == "L" else (m * n * n, 4, {9: 1})


def _cut_gemv(*arguments: Any) -> _Cut:
    form, m, n, _, _, lda, *_, step = arguments
    work = _VECTOR_COST * m * n
    return (work, 1, {4: 1, 9: step}) if form == "N" else (work, 2, {4: lda, 9: step})


_CUTS = {"dgemm": (13, _cut_gemm), "dtrsm": (11, _cut_trsm), "dgemv": (11, _cut_gemv)}

_IR = """
define internal void @panel(ptr %plan, ptr %arguments, ptr %c, ptr %d, i64 %panel) nounwind {{
%size = alloca i64
%head = load {{i64, i64, i64, i64}}, ptr %plan
%extent = extractvalue {{i64, i64, i64, i64}} %head, 1
%width = extractvalue {{i64, i64, i64, i64}} %head, 2
%place = extractvalue {{i64, i64, i64, i64}} %head, 3
%start = mul i64 %panel, %width
%left = sub i64 %extent, %start
%is.last = icmp slt i64 %left, %width
%own = select i1 %is.last, i64 %left, i64 %width
store i64 %own, ptr %size
{loads}
call void {routine}({parameters})
ret void
}}
define void @run(ptr %plan, {parameters}) nounwind {{
%arguments = alloca ptr, i64 16
{stores}
%panels = load i64, ptr %plan
%useful = sub i64 %panels, 1
call void {share}(ptr @panel, i64 %panels, i64 %useful,
    ptr %plan, ptr %arguments, ptr null, ptr null)
ret void
}}
"""
_STORE = """%a{i}.at = getelementptr ptr, ptr %arguments, i64 {i}
store ptr %a{i}, ptr %a{i}.at"""
_LOAD = """%a{i}.at = getelementptr ptr, ptr %arguments, i64 {i}
%whole{i} = load ptr, ptr %a{i}.at
%stride{i}.at = getelementptr i64, ptr %plan, i64 {stride}
%stride{i} = load i64, ptr %stride{i}.at
%offset{i} = mul i64 %start, %stride{i}
%moved{i} = getelementptr double, ptr %whole{i}, i64 %offset{i}
%is.cut{i} = icmp eq i64 %place, {i}
%a{i} = select i1 %is.cut{i}, ptr %size, ptr %moved{i}"""


@cache
def _panelled(name: str) -> MachineCode:
    places = range(_CUTS[name][0])
    text = _IR.format(
        routine=symbols.blas(name),
        share=SHARE,
        parameters=", ".join(f"ptr %a{i}" for i in places),
        stores="\n".join(_STORE.format(i=i) for i in places),
        loads="\n".join(_LOAD.format(i=i, stride=4 + i) for i in places),
    )
    return machine_code(text)


symbols.OWN_LIBRARIES["panels"] = lambda name: _panelled(name).address
