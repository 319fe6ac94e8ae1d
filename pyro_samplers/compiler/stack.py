"""The stack that native code runs on, in place of its caller's.

A long program spills more values than a thread's stack holds, and LAPACK needs room of its own.
"""

from __future__ import annotations

import ctypes
import mmap
import sysconfig
import threading
from collections.abc import Callable
from typing import Any

from .context import field

#: Those of every function. On Windows a large frame would call ``__chkstk`` to grow the stack,
#: which no library exports under that name, and which this stack does not need.
ATTRIBUTES = 'nounwind "no-stack-arg-probe"'

# Windows keeps a stack's base and limit in the thread's information block, so these change with the
# stack. Libraries do call ``__chkstk``, which touches every page down from the limit, and a C++
# exception, as in SciPy's ``erfinv``, ends the process if its handler lies above the base.
_BOUNDS = "ptr addrspace(256) inttoptr (i64 8 to ptr addrspace(256)), align 8"
_FIELDS = f"{field('thread_stack')}\n{field('thread_bounds')}"
_SAVE_BOUNDS = _OWN_BOUNDS = _THREAD_BOUNDS = _NOTE_BOUNDS = ""
if sysconfig.get_platform() == "win-amd64":
    _SAVE_BOUNDS = f"""%saved = load volatile [2 x ptr], {_BOUNDS}
store [2 x ptr] %saved, ptr %thread_bounds.at
%own_bounds = insertvalue [2 x ptr] zeroinitializer, ptr %top, 0"""
    _NOTE_BOUNDS = f"%own_bounds = load volatile [2 x ptr], {_BOUNDS}"
    _OWN_BOUNDS = f"store volatile [2 x ptr] %own_bounds, {_BOUNDS}"
    _THREAD_BOUNDS = f"""%thread_bounds = load [2 x ptr], ptr %thread_bounds.at
store volatile [2 x ptr] %thread_bounds, {_BOUNDS}"""

#: Around a call of Python, which checks its depth against the thread's own stack.
LEAVE = f"""{_FIELDS}
{_NOTE_BOUNDS}
%own_stack = call ptr @llvm.stacksave.p0()
%thread_stack = load ptr, ptr %thread_stack.at
call void @llvm.stackrestore.p0(ptr %thread_stack)
{_THREAD_BOUNDS}"""
RETURN = f"{_OWN_BOUNDS}\ncall void @llvm.stackrestore.p0(ptr %own_stack)"

#: Calls ``run`` with the stack pointer at ``top``. An ``alloca`` outside the first block makes LLVM
#: find this function's own values by the frame pointer, which stays in the caller's stack.
ENTRY = f"""
declare ptr @llvm.stacksave.p0()
declare void @llvm.stackrestore.p0(ptr)
define void @enter(ptr %io, ptr %frame, ptr %context, ptr %link, ptr %top)
{ATTRIBUTES} noinline optnone {{
br label %switch
switch:
%anchor = alloca i8
store volatile i8 0, ptr %anchor
%callers = call ptr @llvm.stacksave.p0()
{_FIELDS}
store ptr %callers, ptr %thread_stack.at
{_SAVE_BOUNDS}
{_OWN_BOUNDS}
call void @llvm.stackrestore.p0(ptr %top)
call void @run(ptr %io, ptr %frame, ptr %context, ptr %link)
call void @llvm.stackrestore.p0(ptr %callers)
{_THREAD_BOUNDS}
ret void
}}"""

LIBRARY_BYTES = 2**24  # for BLAS, LAPACK and signal handlers: twice what a main thread has
# An instruction defines one vector of 64 bytes at most, but may become several in machine code.
BYTES_PER_INSTRUCTION = 256

_local = threading.local()


class Stack:
    """A stack's address space, of which only the pages that are reached take memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # or a fork would share them
        self.top = ctypes.addressof(ctypes.c_char.from_buffer(self._pages)) + size


def run_on_stack(size: int, enter: Callable[..., None], *arguments: Any) -> None:
    """Call an ``ENTRY`` on this thread's stack of at least ``size`` bytes, a multiple of 16.

    Native code that a call back runs meanwhile gets another.
    """
    idle: list[Stack] = vars(_local).setdefault("idle", [])
    stack = idle.pop() if idle else None
    if stack is None or stack.size < size:
        stack = Stack(size)
    enter(*arguments, stack.top)
    idle.append(stack)
