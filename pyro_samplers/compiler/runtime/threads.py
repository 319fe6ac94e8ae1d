"""Spare threads, which share the panels of a large call of BLAS or of a long loop with the caller.

The panels follow from the shapes alone, so the result is the same on any number of threads. With
BLAS's own threads it is not, and they wait by spinning, which is very slow on a busy machine.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from . import symbols
from .machine import MachineCode, machine_code

HAS_THREADS = sys.platform != "win32"  # which has no POSIX threads
MOST_PANELS = 32
#: ``share(function, panels, threads, a, b, c, d)`` calls ``function(a, b, c, d, panel)`` for each
#: panel, and starts at most so many threads for that.
SHARE = "@extern.threads.share"

_spare = ctypes.c_int64(0)


@contextmanager
def spare_threads(count: int) -> Iterator[None]:
    """A context for the whole process, in which work in panels may start so many threads."""
    before, _spare.value = _spare.value, count
    try:
        yield
    finally:
        _spare.value = before


# A job holds the next panel and the arguments of ``share``. Each thread takes panels until none is
# left, so the caller does them all if no other gets a core.
_IR = f"""
%Job = type {{i64, ptr, i64, ptr, ptr, ptr, ptr}}
define internal ptr @work(ptr %job) nounwind {{
%all = load %Job, ptr %job
%function = extractvalue %Job %all, 1
%panels = extractvalue %Job %all, 2
%a = extractvalue %Job %all, 3
%b = extractvalue %Job %all, 4
%c = extractvalue %Job %all, 5
%d = extractvalue %Job %all, 6
br label %take
take:
%panel = atomicrmw add ptr %job, i64 1 monotonic
%is.left = icmp slt i64 %panel, %panels
br i1 %is.left, label %call, label %done
call:
call void %function(ptr %a, ptr %b, ptr %c, ptr %d, i64 %panel)
br label %take
done:
ret ptr null
}}
define void @run(ptr %function, i64 %panels, i64 %useful,
    ptr %a, ptr %b, ptr %c, ptr %d) nounwind {{
entry:
%job = alloca %Job
%threads = alloca ptr, i64 {MOST_PANELS}
%with.function = insertvalue %Job zeroinitializer, ptr %function, 1
%with.panels = insertvalue %Job %with.function, i64 %panels, 2
%with.a = insertvalue %Job %with.panels, ptr %a, 3
%with.b = insertvalue %Job %with.a, ptr %b, 4
%with.c = insertvalue %Job %with.b, ptr %c, 5
%all = insertvalue %Job %with.c, ptr %d, 6
store %Job %all, ptr %job
%spare = load volatile i64, ptr @extern.threads.spare, align 8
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


@cache
def _share() -> MachineCode:
    return machine_code(_IR)


def _address(name: str) -> int:
    return ctypes.addressof(_spare) if name == "spare" else _share().address


symbols.OWN_LIBRARIES["threads"] = _address
