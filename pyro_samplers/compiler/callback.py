"""A Python function that native code calls as it calls any compiled function.

One piece of machine code serves them all. It tries the compiled paths of the function, if there
are any, and calls Python where none of them holds. An exception waits in the context, which ends
every loop, until the outermost call returns and raises it.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .code import Code, Signature
from .codegen.assembly import PARAMETERS, ConstantPool
from .native import Native, require_native_code
from .pytrees import flatten, rebuild
from .runtime.context import field
from .runtime.machine import MachineCode, machine_code
from .runtime.stack import ATTRIBUTES, LEAVE, RETURN
from .runtime.symbols import python
from .trace.ties import ties_minded

#: Held while the user's own code is called back, which need not be safe on threads.
PYTHON_LOCK = threading.RLock()
MAX_PATHS = 32
TORCH_WORK = 5_000_000  #: of a model's evaluation in torch, as ``Native.work`` counts it

_local = threading.local()


class Outcome(IntEnum):
    """What Python tells the machine code."""

    DONE = 0
    MISSED = 1  #: the caller's path does not hold here
    RETRY = 2  #: there are more paths by now


# The link has this code's address, the Python callable, the size of the paths' frame, and their
# links up to a null. The frame lies on the stack, as callers were linked before the paths existed.
_IR = f"""
define void @run({PARAMETERS}) {ATTRIBUTES} noinline optnone {{
{field("stop")}
{field("failed")}
{field("missed")}
{field("bad_index")}
{field("error")}
br label %start
start:
%size.at = getelementptr i64, ptr %link, i64 2
%size = load i64, ptr %size.at
%room = alloca double, i64 %size, align 64
%paths = getelementptr ptr, ptr %link, i64 3
%bad_index = load i64, ptr %bad_index.at
br label %next
next:
%tried = phi i64 [0, %start], [%following, %forget], [%tried, %answered]
%halt = load volatile i64, ptr %stop.at
%goes_on = icmp eq i64 %halt, 0
br i1 %goes_on, label %look, label %done
look:
%path.at = getelementptr ptr, ptr %paths, i64 %tried
%path = load atomic ptr, ptr %path.at acquire, align 8
%is_last = icmp eq ptr %path, null
br i1 %is_last, label %python, label %try
try:
%address = load ptr, ptr %path
call void %address(ptr %io, ptr %room, ptr %context, ptr %path)
%missed = load i16, ptr %missed.at
%holds = icmp eq i16 %missed, 0
br i1 %holds, label %done, label %forget
forget:
store i16 0, ptr %missed.at
store i64 %bad_index, ptr %bad_index.at
%following = add i64 %tried, 1
br label %next
python:
{LEAVE}
%gil = call i32 {python("PyGILState_Ensure")}()
%callable.at = getelementptr ptr, ptr %link, i64 1
%callable = load ptr, ptr %callable.at
%result = call ptr (ptr, ptr, ...) {python("PyObject_CallFunction")}(
  ptr %callable, ptr @format, ptr %io, i64 %tried)
%raised = icmp eq ptr %result, null
br i1 %raised, label %keep, label %read
keep:
%value.at = getelementptr ptr, ptr %error.at, i64 1
%traceback.at = getelementptr ptr, ptr %error.at, i64 2
call void {python("PyErr_Fetch")}(ptr %error.at, ptr %value.at, ptr %traceback.at)
store i16 1, ptr %failed.at
br label %answered
read:
%number = call i64 {python("PyLong_AsLongLong")}(ptr %result)
call void {python("Py_DecRef")}(ptr %result)
br label %answered
answered:
%outcome = phi i64 [{Outcome.DONE:d}, %keep], [%number, %read]
call void {python("PyGILState_Release")}(i32 %gil)
{RETURN}
switch i64 %outcome, label %done [
  i64 {Outcome.MISSED:d}, label %miss  i64 {Outcome.RETRY:d}, label %next]
miss:
store i16 1, ptr %missed.at
br label %done
done:
ret void
}}
@format = private constant [3 x i8] c"KL\\00"
"""


@cache
def _machine() -> MachineCode:
    require_native_code()
    return machine_code(_IR)


class _Dispatcher(Code):
    """The one machine code, with the interface of a particular function."""

    def __init__(self, signature: Signature, work: int) -> None:
        self.machine, self.pool = _machine(), ConstantPool([])
        self.frame_size, self.stack_bytes, self.draws = 0, 4096, False
        self.has_long_scan = False
        self.operators, self.elements, self.work = 1, work, work
        self._lay_out(signature, [None] * len(signature.outputs))


class Callback(Native):
    """A Python function of tensors, which is called with inputs of fixed shapes and ``dtypes``.

    Attributes:
        reason: Why it is not compiled, as ``timed_by`` reports it.
    """

    def __init__(
        self,
        signature: Signature,
        treedef: Any,
        dtypes: Sequence[torch.dtype],
        reason: str,
        work: int,
    ) -> None:
        super().__init__(_Dispatcher(signature, work), treedef, ())
        self.reason = reason
        self._memory: Any = ctypes.c_double * self._code.interface_size
        kinds = [torch.empty(0, dtype=dtype, device="cpu").numpy().dtype for dtype in dtypes]
        self._inputs = list(zip(self._code.input_spans, signature.input_shapes, kinds, strict=True))
        self._callable = self._respond  # the link holds only its address
        self._link = np.zeros(3 + MAX_PATHS + 1, np.uintp)
        self._link[:2] = self._code.machine.address, id(self._callable)
        self._link_address = self._link.ctypes.data

    def compute(self, inputs: list[Tensor], tried: int) -> Sequence[Tensor] | Outcome:
        """The outputs, at inputs where so many paths have been tried in vain."""
        raise NotImplementedError

    def _respond(self, address: int, tried: int) -> int:
        memory = np.frombuffer(self._memory.from_address(address))
        inputs = [torch.from_numpy(memory[at].reshape(s).astype(t)) for at, s, t in self._inputs]
        outputs = self.compute(inputs, tried)
        if isinstance(outputs, Outcome):
            return outputs
        for span, output in zip(self._code.output_spans, outputs, strict=True):
            memory[span] = output.numpy(force=True).ravel()
        return Outcome.DONE

    def _fits(self, outputs: Sequence[Tensor]) -> bool:
        return [x.shape for x in outputs] == [shape for shape, _ in self._code.signature.outputs]

    def _timed(self, function: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = function(*args)
        if listener := getattr(_local, "listener", None):
            listener(self.reason, time.perf_counter() - start)
        return result


class WholeFunction(Callback):
    """A function that is not compiled at all, for compiled code to call."""

    def __init__(self, function: Callable[..., Any], example: tuple[Any, ...], reason: str) -> None:
        (inputs, self._arguments), self._function = flatten(example), function
        outputs, treedef = flatten(function(*example))
        signature, dtypes = Signature.of(inputs, outputs), [x.dtype for x in inputs]
        super().__init__(signature, treedef, dtypes, reason, TORCH_WORK)

    def compute(self, inputs: list[Tensor], tried: int) -> Sequence[Tensor]:
        with PYTHON_LOCK, ties_minded():
            result = self._timed(self._function, *rebuild(self._arguments, inputs))
        outputs, treedef = flatten(result)
        if treedef != self._skeleton or not self._fits(outputs):
            raise ValueError("A function that is called back must give tensors of fixed shapes.")
        return outputs


@contextmanager
def timed_by(listener: Callable[[str, float], None]) -> Iterator[None]:
    """Call ``listener(reason, seconds)`` after each call back on this thread."""
    outer, _local.listener = getattr(_local, "listener", None), listener
    try:
        yield
    finally:
        _local.listener = outer
