"""Large calls of BLAS, cut into panels that spare threads share with the caller.

The panels follow from the shapes alone, so the result is the same on any number of threads. With
BLAS's own threads it is not, and they wait by spinning, which is very slow on a busy machine.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from . import symbols
from .machine import MachineCode, machine_code
from .symbols import Symbol

_LEAST_WIDTH = 64  # each panel copies the operand that all share
_LEAST_WORK = 2**22  # multiplications, which take several times as long as starting a thread
_MOST_PANELS = 32
_VECTOR_COST = 8  # of a multiplication in dgemv, which waits for memory

_spare = ctypes.c_int64(0)


@contextmanager
def spare_threads(count: int) -> Iterator[None]:
    """A context for the whole process, in which a large call of BLAS may start so many threads."""
    before, _spare.value = _spare.value, count
    try:
        yield
    finally:
        _spare.value = before


def in_panels(routine: Symbol, arguments: Sequence[Any]) -> tuple[Symbol, bytes] | None:
    """The function that makes a large call in panels, and the plan that it takes first."""
    name = routine.rpartition(".")[2]
    if name not in _CUTS or sys.platform == "win32":  # which has no POSIX threads
        return None
    work, place, strides = _CUTS[name][1](*arguments)
    extent = arguments[place]
    most = min(extent // _LEAST_WIDTH, work // _LEAST_WORK, _MOST_PANELS)
    if most < 2:
        return None
    panels = 1 << most.bit_length() - 1
    width = -(-extent // (8 * panels)) * 8
    # The threads worth starting, the extent and a panel's part of it, its place, and the strides.
    plan = [panels - 1, extent, width, place, *[strides.get(i, 0) for i in range(len(arguments))]]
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

# A job holds the start of the next panel, the plan and the arguments. Each thread takes panels
# until none is left, so the caller does them all if no other gets a core.
_IR = """
define internal ptr @work(ptr %job) nounwind {{
%size = alloca i64
%plan.at = getelementptr ptr, ptr %job, i64 1
%plan = load ptr, ptr %plan.at
%head = load {{i64, i64, i64, i64}}, ptr %plan
%extent = extractvalue {{i64, i64, i64, i64}} %head, 1
%width = extractvalue {{i64, i64, i64, i64}} %head, 2
%place = extractvalue {{i64, i64, i64, i64}} %head, 3
br label %take
take:
%start = atomicrmw add ptr %job, i64 %width monotonic
%left = sub i64 %extent, %start
%is.left = icmp sgt i64 %left, 0
br i1 %is.left, label %panel, label %done
panel:
%is.last = icmp slt i64 %left, %width
%own = select i1 %is.last, i64 %left, i64 %width
store i64 %own, ptr %size
{loads}
call void {routine}({parameters})
br label %take
done:
ret ptr null
}}
define void @run(ptr %plan, {parameters}) nounwind {{
entry:
%job = alloca ptr, i64 16
%threads = alloca ptr, i64 {most}
store i64 0, ptr %job
%plan.at = getelementptr ptr, ptr %job, i64 1
store ptr %plan, ptr %plan.at
{stores}
%useful = load i64, ptr %plan
%spare = load volatile i64, ptr @extern.panels.spare, align 8
br label %starting
starting:
%started = phi i64 [0, %entry], [%more, %start]
%is.useful = icmp slt i64 %started, %useful
%is.spare = icmp slt i64 %started, %spare
%goes.on = and i1 %is.useful, %is.spare
br i1 %goes.on, label %start, label %share
start:
%new = getelementptr ptr, ptr %threads, i64 %started
%error = call i32 @extern.process.pthread_create(ptr %new, ptr null, ptr @work, ptr %job)
%more = add i64 %started, 1
%has.begun = icmp eq i32 %error, 0
br i1 %has.begun, label %starting, label %share
share:
call ptr @work(ptr %job)
br label %joining
joining:
%joined = phi i64 [0, %share], [%next, %join]
%is.running = icmp slt i64 %joined, %started
br i1 %is.running, label %join, label %done
join:
%thread.at = getelementptr ptr, ptr %threads, i64 %joined
%thread = load ptr, ptr %thread.at
call i32 @extern.process.pthread_join(ptr %thread, ptr null)
%next = add i64 %joined, 1
br label %joining
done:
ret void
}}
"""
_STORE = """%a{i}.at = getelementptr ptr, ptr %job, i64 {slot}
store ptr %a{i}, ptr %a{i}.at"""
_LOAD = """%a{i}.at = getelementptr ptr, ptr %job, i64 {slot}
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
        most=_MOST_PANELS,
        parameters=", ".join(f"ptr %a{i}" for i in places),
        stores="\n".join(_STORE.format(i=i, slot=2 + i) for i in places),
        loads="\n".join(_LOAD.format(i=i, slot=2 + i, stride=4 + i) for i in places),
    )
    return machine_code(text)


def _address(name: str) -> int:
    return ctypes.addressof(_spare) if name == "spare" else _panelled(name).address


symbols.OWN_LIBRARIES["panels"] = _address
