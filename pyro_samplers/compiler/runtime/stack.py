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

# On Windows a thread's information block starts with its stack's list of handlers, base and limit,
# which must change with the stack, as for a fiber. Libraries do call ``__chkstk``, which touches
# every page down from the limit. A C++ exception, as in SciPy's ``erfinv``, reads the other two.
_TIB = "ptr addrspace(256) null"
_EMPTY_TIB = "[ptr inttoptr (i64 -1 to ptr), ptr null, ptr null]"
_FIELDS = f"{field('thread_stack')}\n{field('thread_tib')}"
_SAVE_TIB = _OWN_TIB = _THREAD_TIB = _NOTE_TIB = ""
if sysconfig.get_platform() == "win-amd64":
    _SAVE_TIB = f"""%saved = load volatile [3 x ptr], {_TIB}
store [3 x ptr] %saved, ptr %thread_tib.at
%own_tib = insertvalue [3 x ptr] {_EMPTY_TIB}, ptr %top, 1"""
    _NOTE_TIB = f"%own_tib = load volatile [3 x ptr], {_TIB}"
    _OWN_TIB = f"store volatile [3 x ptr] %own_tib, {_TIB}"
    _THREAD_TIB = f"""%thread_tib = load [3 x ptr], ptr %thread_tib.at
store volatile [3 x ptr] %thread_tib, {_TIB}"""
#: Whether it is safe to change stacks. Windows on Arm keeps that block elsewhere.
CAN_SWITCH = sysconfig.get_platform() != "win-arm64"

#: Around a call of Python, which checks its depth against the thread's own stack.
LEAVE = f"""{_FIELDS}
{_NOTE_TIB}
%own_stack = call ptr @llvm.stacksave.p0()
%thread_stack = load ptr, ptr %thread_stack.at
call void @llvm.stackrestore.p0(ptr %thread_stack)
{_THREAD_TIB}"""
RETURN = f"{_OWN_TIB}\ncall void @llvm.stackrestore.p0(ptr %own_stack)"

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
{_SAVE_TIB}
{_OWN_TIB}
call void @llvm.stackrestore.p0(ptr %top)
call void @run(ptr %io, ptr %frame, ptr %context, ptr %link)
call void @llvm.stackrestore.p0(ptr %callers)
{_THREAD_TIB}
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
