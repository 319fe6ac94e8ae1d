"""Compiled functions, called as the torch functions that they were recorded from."""

from __future__ import annotations

import ctypes
import dataclasses
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .assembly import Context, aligned_zeros
from .emit import emit
from .exponential import matrix_exp
from .machine import MachineCode
from .nests import flatten, rebuild
from .poison import POISONS, PoisoningRecorder
from .recorder import DECOMPOSITIONS, Recorder, active_recorder, record, unrecorded
from .stack import BYTES_PER_INSTRUCTION, LIBRARY_BYTES, thread_stack
from .tape import Call, CompilerFault, Data, Loop, NotCompilable, Operation, Tape, View
from .translate import translate

MAX_FRAME_BYTES = 2**30
CACHED_FUNCTIONS = 64

# A call releases the GIL.
_Signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(Context), ctypes.c_void_p)
_lock = threading.RLock()

DECOMPOSITIONS[torch.ops.aten.linalg_matrix_exp.default] = matrix_exp


class Stopped(Exception):
    """Native code returned early because its stream was stopped."""


class Stream:
    """The random numbers of one line of work, and a switch that ends its loops early."""

    def __init__(self, seed: int) -> None:
        self.generator = np.random.Generator(np.random.SFC64(seed))
        self.context = Context(self.generator.bit_generator.ctypes.bit_generator)
        self.context.owner = self.generator  # of the memory that it points to

    def stop(self) -> None:
        """May be called from any thread."""
        self.context.stop = 1


class Native:
    """Computes in float64, and returns the dtypes of the recording."""

    def __init__(self, tape: Tape, skeleton: Any) -> None:
        try:
            self._compile(tape)
        except NotCompilable:
            raise
        except Exception as error:
            raise CompilerFault(f"the compiler failed with {error!r}") from error
        self._skeleton = skeleton
        #: What a call costs in torch: its operators, and the elements that they read and write.
        self.operators, self.elements = len(tape.entries), _elements(tape)

    def _compile(self, tape: Tape) -> None:
        program = translate(tape)
        assembly = emit(program)
        if 8 * assembly.frame_size > MAX_FRAME_BYTES:
            raise NotCompilable(f"it needs more than {MAX_FRAME_BYTES >> 30} GiB of working memory")
        #: The least that a native call costs: the doubles that it touches.
        self.cells = assembly.frame_size + sum(map(len, assembly.data))
        self.input_offsets, self.output_offsets = program.input_offsets, program.output_offsets
        self.frame_size = assembly.frame_size
        self._code = MachineCode(assembly.text())
        callees = list(_callees(tape.entries))
        self._referenced = assembly.data, callees  # the code holds their addresses
        deepest = max([callee.stack_bytes for callee in callees], default=LIBRARY_BYTES)
        self.stack_bytes: int = BYTES_PER_INSTRUCTION * len(assembly.lines) + deepest
        self.address = self._code.address
        self._run = _Signature(self._code.entry)
        self._input_shapes = [view.shape for view in tape.inputs]
        self._outputs = [(output.shape, _numpy_dtype(output)) for output in tape.outputs]
        self._input_spans = _spans(self.input_offsets, tape.inputs)
        self._output_spans = _spans(self.output_offsets, tape.outputs)

    def __call__(self, *args: Any, stream: Stream | None = None) -> Any:
        leaves, _ = flatten(args)
        if [leaf.shape for leaf in leaves] != self._input_shapes:
            raise ValueError(f"The function was compiled for the shapes {self._input_shapes}.")
        recorder = active_recorder()
        outputs = self._note(recorder, leaves) if recorder else self._execute(leaves, stream)
        return rebuild(self._skeleton, outputs)

    def each(self, rows: np.ndarray) -> Any:
        """The results for each row, stacked as NumPy arrays. An index out of range gives NaN."""
        frame, stack, stream = (
            aligned_zeros(self.frame_size),
            thread_stack(self.stack_bytes),
            Stream(0),
        )
        (given,), end = self._input_spans, max(span.stop for span in self._output_spans)
        address, found = frame.ctypes.data, np.empty((len(rows), end))
        for row, results in zip(rows, found, strict=True):
            frame[given], stream.context.bad_index = row, 0
            self._run(address, stream.context, stack.top)
            results[:] = math.nan if stream.context.bad_index else frame[:end]
        pairs = zip(self._output_spans, self._outputs, strict=True)
        leaves: Any = [found[:, span].reshape(len(rows), *shape) for span, (shape, _) in pairs]
        return rebuild(self._skeleton, leaves)

    def _execute(self, leaves: list[Tensor], stream: Stream | None) -> list[Tensor]:
        context = (stream or Stream(0)).context
        frame = aligned_zeros(self.frame_size)
        for leaf, span in zip(leaves, self._input_spans, strict=True):
            frame[span] = (leaf.detach() if leaf.requires_grad else leaf).numpy().ravel()
        stack = thread_stack(self.stack_bytes)
        self._run(frame.ctypes.data, context, stack.top)
        if context.stop:
            raise Stopped
        if context.bad_index:
            context.bad_index = 0
            raise IndexError("An index that depends on a varying value is out of range.")
        return [
            torch.from_numpy(frame[span].reshape(shape).astype(dtype))
            for span, (shape, dtype) in zip(self._output_spans, self._outputs, strict=True)
        ]

    def _note(self, recorder: Recorder, leaves: list[Tensor]) -> list[Tensor]:
        """Become one entry of the recording under way, with ones standing in for the results."""
        with unrecorded():
            outputs = [torch.from_numpy(np.ones(shape, dtype)) for shape, dtype in self._outputs]
            entry = Call(self, recorder.describe(leaves), tuple(map(recorder.track, outputs)))
        recorder.entries.append(entry)
        return outputs


def compile_function(function: Callable[..., Any], *examples: tuple[Any, ...]) -> Native:
    """Record a function on each example, a tuple of arguments, and compile it.

    Code is reused only for an equal recording, data included. Before anything new is compiled, the
    function is recorded at least twice more, to show that nothing varying got past the recorder.
    """
    # Recorded outside the lock, as the function may take one that a thread waiting for ours holds.
    recording = _record_nested(function, examples[0], recorder := Recorder())
    slot = _recording_slot(recording)
    if not slot:
        for line in recorder.factorisations:
            _refuse_catching(function, examples[0], line)
        for turn in range(1, max(len(examples), len(POISONS) + 1)):
            _confirm(recording, function, examples[turn % len(examples)], POISONS[turn % 2])
        with _lock:
            if not slot:
                slot.append(Native(*recording))
    return slot[0]


def _confirm(recording: Any, function: Callable[..., Any], args: Any, poison: int) -> None:
    """Raise unless the function gives the same recording when it cannot read what varies."""
    recorder = PoisoningRecorder(poison)
    try:
        with suppress(Exception):  # if the poison is not the cause, it is raised again below
            if _record_nested(function, args, recorder) == recording:
                return
    finally:
        recorder.restore()
    if _record_nested(function, args) != recording:
        raise NotCompilable("what it computes changes from call to call")
    raise NotCompilable(
        "it uses a varying value outside torch's dispatcher, as through DLPack, another thread, "
        "C++ or NumPy"
    )


def _refuse_catching(function: Callable[..., Any], args: Any, line: str) -> None:
    """Native code gives NaN where torch raises, so it would never take an ``except`` clause."""
    recorder = Recorder()
    recorder.failing_factorisation = line
    try:
        _record_nested(function, args, recorder)
    except NotCompilable:
        pass
    except Exception:
        return
    raise NotCompilable(f"it catches the error of a factorisation that fails{line}")


def run_compiled(
    function: Callable[..., Any], *args: Any, stream: Stream, scope: object = None
) -> Any:
    """Call a function natively, recording it once for each set of shapes.

    Arguments other than tensors must be hashable, and are compiled in. Code from outside this
    package may read globals, so it is recorded again for each ``scope``, by default the stream.
    """
    leaves, skeleton = flatten(args)
    slots = _slots(function, skeleton, *[(leaf.shape, leaf.dtype) for leaf in leaves])
    if isinstance(slots, WeakKeyDictionary):
        native = slots.get(scope or stream)
        native = native or slots.setdefault(scope or stream, compile_function(function, args))
    else:
        if not slots:
            with _lock:
                if not slots:
                    slots.append(Native(*_record_nested(function, args)))
        native = slots[0]
    return rebuild(native._skeleton, native._execute(leaves, stream))


@lru_cache(maxsize=CACHED_FUNCTIONS)
def _slots(function: Any, skeleton: Any, *shapes: Any) -> list[Native] | WeakKeyDictionary:
    """A place for one compiled function, or for one in each scope."""
    return [] if _is_fixed((function, skeleton)) else WeakKeyDictionary()


def _is_fixed(static: Any) -> bool:
    """Whether a part of a call is known to do the same every time."""
    if isinstance(static, tuple):
        return all(map(_is_fixed, static))
    plain = bool, int, float, str, slice, torch.dtype, torch.device, Native
    if static is None or static is tuple or static is Tensor or type(static) in plain:
        return True
    if dataclasses.is_dataclass(type(static)):
        return _is_fixed((type(static), *vars(static).values()))
    is_code = isinstance(static, type) or (inspect.isfunction(static) and not static.__closure__)
    return is_code and static.__module__.partition(".")[0] == "pyro_samplers"


@lru_cache(maxsize=CACHED_FUNCTIONS // 4)
def _recording_slot(recording: tuple[Tape, Any]) -> list[Native]:
    return []


def _record_nested(
    function: Callable[..., Any], args: tuple[Any, ...], recorder: Recorder | None = None
) -> tuple[Tape, Any]:
    leaves, skeleton = flatten(args)
    skeletons = []

    def on_leaves(*leaves: Tensor) -> list[Tensor]:
        outputs, output_skeleton = flatten(function(*rebuild(skeleton, leaves)))
        skeletons.append(output_skeleton)
        return outputs

    return record(on_leaves, leaves, recorder or Recorder()), skeletons[0]


def _spans(offsets: list[int], tensors: Any) -> list[slice]:
    sizes = [math.prod(tensor.shape) for tensor in tensors]
    return [slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]


def _elements(tape: Tape) -> int:
    operations = [entry for entry in tape.entries if isinstance(entry, Operation)]
    tensors = [x for entry in operations for x in (*entry.args, *entry.outputs)]
    return 1 + sum(math.prod(x.shape) for x in tensors if isinstance(x, View | Data))


def _numpy_dtype(output: Any) -> np.dtype:
    name = output.dtype if isinstance(output, Data) else str(output.dtype).removeprefix("torch.")
    return np.dtype(name)


def _callees(entries: tuple[Any, ...]) -> Iterator[Native]:
    for entry in entries:
        if isinstance(entry, Call):
            yield entry.function
        elif isinstance(entry, Loop):
            yield from _callees(entry.body)
