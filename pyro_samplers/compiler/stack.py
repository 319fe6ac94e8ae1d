"""The stack that native code runs on, in place of its caller's.

A long program spills more values than a thread's stack holds, and LAPACK needs room of its own.
"""

from __future__ import annotations

import ctypes
import mmap
import threading

#: Calls ``run`` with the stack pointer at ``top``. An ``alloca`` outside the first block makes LLVM
#: find this function's own values by the frame pointer, which stays in the caller's stack.
ENTRY = """
declare ptr @llvm.stacksave.p0()
declare void @llvm.stackrestore.p0(ptr)
define void @enter(ptr %io, ptr %frame, ptr %context, ptr %link, ptr %top)
nounwind noinline optnone {
br label %switch
switch:
%anchor = alloca i8
store volatile i8 0, ptr %anchor
%callers = call ptr @llvm.stacksave.p0()
call void @llvm.stackrestore.p0(ptr %top)
call void @run(ptr %io, ptr %frame, ptr %context, ptr %link)
call void @llvm.stackrestore.p0(ptr %callers)
ret void
}"""

LIBRARY_BYTES = 2**24  # for BLAS, LAPACK and signal handlers: twice what a main thread has
# An instruction defines one vector of 64 bytes at most, but may become several in machine code.
BYTES_PER_INSTRUCTION = 256

_local = threading.local()


class Stack:
    """A stack's address space, of which only the pages that are reached take memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # or a fork would share them
        self.top = ctypes.addressof(ctypes.c_char.from_buffer(self._pages)) + size


def thread_stack(size: int) -> Stack:
    """This thread's stack for native code, of at least ``size`` bytes, a multiple of 16."""
    stack = getattr(_local, "stack", None)
    if stack is None or stack.size < size:
        stack = _local.stack = Stack(size)
    return stack
