"""Compiled functions, called as the torch functions that they were recorded from."""

from __future__ import annotations

import dataclasses
import inspect
import io
import math
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .code import Code, Signature
from .codegen.assembly import aligned_zeros
from .collector import collector_paused
from .exponential import matrix_exp
from .pytrees import flatten, map_statics, rebuild
from .runtime import self_test
from .runtime.cache import DiskEntry, MemoryCache
from .runtime.context import Context
from .runtime.machine import processor
from .runtime.stack import CAN_SWITCH, LIBRARY_BYTES, run_on_stack
from .sources import sources_digest
from .trace.poison import POISONS, PoisoningRecorder
from .trace.recorder import DECOMPOSITIONS, Recorder, active_recorder, record, unrecorded
from .trace.tape import Call, CatchesFactorisation, NotCompilable, Tape, last_copies, without_data
from .trace.ties import ties

if TYPE_CHECKING:
    from .trace.python_calls import PythonCalls

MAX_FRAME_BYTES = 2**30
CACHED_FUNCTIONS = 64
MAX_CACHED_BYTES = 2**27
_BYTES_PER_OPERATOR = 1000  # on a tape

_lock = threading.RLock()
_by_tape: MemoryCache[Native] = MemoryCache(MAX_CACHED_BYTES)
_confirmed: deque[int] = deque(maxlen=CACHED_FUNCTIONS)  # hashes of programs, without their data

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
        """End the loops that run on this stream. It may be called from any thread."""
        self.context.stop = 1

    def interrupt_if_stopped(self) -> None:
        """Raise what no ``except Exception`` in a model or in the compiler will catch."""
        if self.context.stop:
            raise KeyboardInterrupt


class Native:
    """A compiled function: machine code, linked to the compiled functions that it calls.

    It computes in float64, and returns the dtypes of the recording.
    """

    def __init__(self, code: Code, treedef: Any, callees: tuple[Native, ...]) -> None:
        self._code, self._skeleton, self._callees = code, treedef, callees
        self.frame_size: int = code.frame_size + max([f.frame_size for f in callees], default=0)
        if 8 * (code.interface_size + self.frame_size) > MAX_FRAME_BYTES:
            raise NotCompilable(f"it needs more than {MAX_FRAME_BYTES >> 30} GiB of working memory")
        deepest = max([callee.stack_bytes for callee in callees], default=LIBRARY_BYTES)
        self.stack_bytes: int = code.stack_bytes + deepest
        self.draws: bool = code.draws or any(callee.draws for callee in callees)
        #: Whether something that it calls computes in float32.
        self.rounds: bool = any(callee.rounds for callee in callees)
        #: The least that a native call costs: the doubles that it touches.
        self.cells = code.interface_size + self.frame_size + code.pool.array_size
        #: What a call costs in torch: its operators, and the elements that they read and write.
        self.operators, self.elements = code.operators, code.elements
        self.has_long_scan = code.has_long_scan  #: which ``vmap`` would make a Python loop of
        #: An estimate of a native call's work: those elements, with its loops' and its callees'.
        self.work: int = code.work + sum(callee.work for callee in callees)
        #: The memory that it keeps between calls.
        self.nbytes: int = 8 * code.pool.array_size + code.machine.nbytes
        self.nbytes += sum(callee.nbytes for callee in callees)
        own = code.machine.address, code.pool.address
        self._link = np.array([*own, *[callee._link_address for callee in callees]], np.uintp)
        self._link_address: int = self._link.ctypes.data

    def __call__(self, *args: Any, stream: Stream | None = None) -> Any:
        leaves, _ = flatten(args)
        self._code.signature.check(leaves)
        if active_recorder():
            return rebuild(self._skeleton, _note_call(self, self._code.signature, leaves))
        return self._execute(leaves, stream)

    def each(self, rows: np.ndarray) -> Any:
        """The results for each row, stacked as NumPy arrays. An index out of range gives NaN."""
        code, context = self._code, self._own_context()
        (given,), end = code.input_spans, code.interface_size
        (memory, arguments), found = self._workspace(context), np.empty((len(rows), end))
        for row, results in zip(rows, found, strict=True):
            memory[given], context.bad_index = row, 0
            run_on_stack(self.stack_bytes, code.machine.enter, *arguments)
            context.raise_failure()
            results[:] = math.nan if context.bad_index else memory[:end]
        pairs = zip(code.output_spans, code.signature.outputs, strict=True)
        leaves: Any = [found[:, span].reshape(len(rows), *shape) for span, (shape, _) in pairs]
        return rebuild(self._skeleton, leaves)

    def in_turn(self, calls: Iterable[tuple[Any, ...]], stream: Stream) -> Iterator[Any]:
        """The result for each tuple of arguments. It holds only until the next is asked for."""
        workspace = self._workspace(stream.context)
        for args in calls:
            self._code.signature.check(leaves := flatten(args)[0])
            self._run(leaves, stream.context, *workspace)
            yield rebuild(self._skeleton, self._code.read_outputs(workspace[0], copy=False))

    def _own_context(self) -> Context:
        """The context of a call with no stream. Seeding takes longer than most calls."""
        return Stream(0).context if self.draws else Context()

    def _workspace(self, context: Context) -> tuple[np.ndarray, tuple[Any, ...]]:
        """Memory that starts with the inputs and outputs, and the arguments of a call in it."""
        size = self._code.interface_size
        memory, address = aligned_zeros(size + self.frame_size)
        return memory, (address, address + 8 * size, context, self._link_address)

    def _execute(self, leaves: list[Tensor], stream: Stream | None, hands_on: bool = False) -> Any:
        """``hands_on`` saves copying the unchanged leaves, which must have the recorded dtypes."""
        context = stream.context if stream else self._own_context()
        memory, arguments = self._workspace(context)
        self._run(leaves, context, memory, arguments)
        return rebuild(self._skeleton, self._code.read_outputs(memory, leaves if hands_on else ()))

    def _run(self, leaves: list[Tensor], context: Context, memory: np.ndarray, args: Any) -> None:
        self._code.write_inputs(leaves, memory)
        run_on_stack(self.stack_bytes, self._code.machine.enter, *args)
        context.raise_failure()
        if context.stop:
            raise Stopped
        if context.bad_index:
            context.bad_index = 0
            raise IndexError("An index that depends on a varying value is out of range.")


@dataclasses.dataclass(frozen=True)
class _Pointer:
    """A stand-in for a compiled function among the arguments, with only its signature."""

    number: int
    signature: Signature
    treedef: Any

    def __call__(self, *args: Any) -> Any:
        leaves, _ = flatten(args)
        self.signature.check(leaves)
        return rebuild(self.treedef, _note_call(self, self.signature, leaves))


class _Recording(NamedTuple):
    tape: Tape
    treedef: Any  # of the result
    callees: tuple[Any, ...]  # in the order of their numbers on the tape


def _note_call(callee: Native | _Pointer, signature: Signature, leaves: list[Tensor]) -> Any:
    """Add a call to the recording under way, with ones standing in for the results."""
    recorder = active_recorder()
    assert recorder, "A function's pointer was kept beyond the recording."
    number = recorder.callees.setdefault(callee, len(recorder.callees))
    with unrecorded():
        outputs = [torch.from_numpy(np.ones(shape, dtype)) for shape, dtype in signature.outputs]
        entry = Call(number, recorder.describe(leaves), tuple(map(recorder.track, outputs)))
    recorder.entries.append(entry)
    return outputs


@collector_paused()
def compile_function(
    function: Callable[..., Any],
    *examples: tuple[Any, ...],
    is_verified: bool = False,
    is_confirmed: bool = False,
    python: PythonCalls | None = None,
) -> Native:
    """Record a function on each example, a tuple of arguments, and compile it.

    Unless the tape equals a recent one, data included, the function is recorded at least twice
    more, to show that nothing varying got past the recorder. If the caller holds the results to
    torch's, and says so by ``is_verified``, that is shown once for all data of the same shapes.
    It ``is_confirmed`` already if all the user's code in it has passed that in another function.
    ``python`` is for ``compile_guarded``, which looks after the misses.
    """
    require_native_code()
    # Recorded outside the lock, as the function may take one that a thread waiting for ours holds.
    recording = record_nested(function, examples[0], recorder := Recorder(python))
    tape, treedef, callees = recording
    known = _by_tape.get(tape)
    # A call back has arguments and code of its own, which are not on the tape.
    calls_back = bool(python and python.reasons)
    if known and not calls_back and (known._skeleton, known._callees) == (treedef, callees):
        return known
    if python and python.decisions:
        examples = examples[:1]  # the others may take other paths
    if not known or calls_back:
        for line in recorder.factorisations:
            _refuse_catching(function, examples[0], line, python)
        program = hash((without_data(tape), frozenset(recorder.authors))) if is_verified else None
        if calls_back or not (is_confirmed or program in _confirmed):
            for turn in range(1, max(len(examples), len(POISONS) + 1)):
                args = examples[turn % len(examples)]
                _confirm(recording, function, args, POISONS[turn % 2], python)
            _confirmed.extend([] if program is None else [program])
    with _lock:
        known = known or _by_tape.get(tape)  # another thread may have compiled it
        native = Native(known._code if known else Code(tape), treedef, callees)
        size = sum(len(data.content) for data in recorder.data)
        size += native.nbytes + _BYTES_PER_OPERATOR * native.operators
        if _by_tape.put(tape, native, size):  # these would keep the data of what had to go
            _slots.cache_clear()
            last_copies.clear()
    return native


def require_native_code() -> None:
    """Raise ``NotCompilable`` if native code fails its self-test."""
    if fault := _installation_fault():
        raise NotCompilable(f"native code does not work in this installation: {fault}")


@cache
def _installation_fault() -> str:
    """Why native code fails its self-test, or nothing. A pass is remembered on disk."""
    if not CAN_SWITCH:
        return "Windows on Arm is not supported"
    entry = DiskEntry("check", repr([sources_digest(), processor(), sys.prefix]).encode())
    if entry.read() is not None:
        return ""
    try:
        with unrecorded():
            example = self_test.example()
        tape, treedef, _ = record_nested(self_test.calls, (example,))
        code = Code(tape._replace(is_cold=True))
        found = Native(code, treedef, ())._execute([example], Stream(self_test.SEED))
        with unrecorded():
            fault = self_test.fault(found)
    except Exception as error:
        fault = str(error)
    if not fault:
        entry.write(b"")
    return fault


def _confirm(recording: Any, function: Any, args: Any, poison: int, python: Any) -> None:
    """Raise unless the function gives the same recording when it cannot read what varies."""
    recorder = PoisoningRecorder(poison, python)
    try:
        with suppress(Exception):  # if the poison is not the cause, it is raised again below
            if record_nested(function, args, recorder) == recording:
                return
    finally:
        recorder.restore()
    if record_nested(function, args, Recorder(python)) != recording:
        raise NotCompilable("what it computes changes from call to call")
    raise NotCompilable(
        "it uses a varying value outside torch's dispatcher, as through DLPack, another thread, "
        "C++ or NumPy"
    )


def _refuse_catching(function: Any, args: Any, line: str, python: PythonCalls | None) -> None:
    """Raise if the function catches the error of the factorisation at a line.

    Native code gives NaN where torch raises, so it would never take the ``except`` clause.
    """
    recorder = Recorder(python)
    recorder.failing_factorisation = line
    try:
        record_nested(function, args, recorder)
    except NotCompilable:
        pass
    except Exception:
        return
    raise CatchesFactorisation(f"it catches the error of a factorisation that fails{line}")


def run_compiled(
    function: Callable[..., Any], *args: Any, stream: Stream, scope: object = None
) -> Any:
    """Call a function natively, recording it once for each set of shapes.

    Arguments other than tensors must be hashable. A ``Native`` is called through a pointer, so the
    code serves any other of the same signature; the rest are compiled in. Code from outside this
    package may read globals, so it is recorded again for each ``scope``, by default the stream.
    """
    leaves, treedef = flatten(args)
    types = tuple([(leaf.shape, leaf.dtype) for leaf in leaves])
    slots = _slots(function, treedef, types)
    if isinstance(slots, WeakKeyDictionary):
        native = slots.get(scope or stream)
        native = native or slots.setdefault(scope or stream, compile_function(function, args))
    else:
        if not slots:
            slots.append(_compile_fixed(function, treedef, leaves, types))
        native = slots[0]
    return native._execute(leaves, stream, hands_on=True)


@collector_paused()
def _compile_fixed(function: Any, treedef: Any, leaves: list[Tensor], types: Any) -> Native:
    """Link the code of one of the package's functions to the ``Native``s among its arguments."""
    pointers: dict[Native, _Pointer] = {}

    def to_pointer(static: Any) -> Any:
        if not isinstance(static, Native):
            return static
        pointer = _Pointer(len(pointers), static._code.signature, static._skeleton)
        return pointers.setdefault(static, pointer)

    def to_native(static: Any) -> Any:
        return list(pointers)[static.number] if isinstance(static, _Pointer) else static

    treedef = map_statics(to_pointer, treedef)
    slot = _signature_slot(function, treedef, types, torch.get_default_dtype())
    if not slot:
        with _lock:
            if not slot:
                slot.append(_load_or_compile(function, treedef, leaves, types))
    code, rest = slot[0]
    return Native(code, *map_statics(to_native, rest))


def _load_or_compile(function: Any, treedef: Any, leaves: list[Tensor], types: Any) -> Any:
    """The code of one of the package's functions. If it is on disk, nothing is recorded."""
    sources, modes = sources_digest(), (torch.get_default_dtype(), ties.are_ignored)
    key = sources and _pickled((sources, processor(), function, treedef, types, modes))
    entry = DiskEntry("function", key) if key else None
    if entry and (content := entry.read()):
        return pickle.loads(content)
    tape, *rest = record_nested(function, rebuild(treedef, leaves))
    compiled = Code(tape), tuple(rest)
    if entry and (content := _pickled(compiled)):
        entry.write(content)
    return compiled


def _pickled(value: Any) -> bytes | None:
    """Bytes that are the same for equal values, or None if a function in it has no global name."""
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # or they would depend on which equal parts are one object
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError):
        return None
    return file.getvalue()


@lru_cache(maxsize=CACHED_FUNCTIONS)
def _slots(function: Any, treedef: Any, types: Any) -> list[Native] | WeakKeyDictionary:
    """A place for one compiled function, or for one in each scope."""
    return [] if _is_fixed((function, treedef)) else WeakKeyDictionary()


@lru_cache(maxsize=CACHED_FUNCTIONS)
def _signature_slot(function: Any, treedef: Any, *types: Any) -> list[tuple[Code, Any]]:
    """A place for a function's code, with its result's treedef and its callees as pointers."""
    return []


def _is_fixed(static: Any) -> bool:
    """Whether a part of a call is known to do the same every time."""
    if isinstance(static, tuple):
        return all(map(_is_fixed, static))
    plain = bool, int, float, str, slice, torch.dtype, torch.device
    if static is None or static is tuple or static is Tensor or type(static) in plain:
        return True
    if isinstance(static, Native):
        return True
    if dataclasses.is_dataclass(type(static)):
        return _is_fixed((type(static), *vars(static).values()))
    is_code = isinstance(static, type) or (inspect.isfunction(static) and not static.__closure__)
    return is_code and static.__module__.partition(".")[0] == "pyro_samplers"


def record_nested(
    function: Callable[..., Any], args: tuple[Any, ...], recorder: Recorder | None = None
) -> _Recording:
    leaves, treedef = flatten(args)
    skeletons = []

    def on_leaves(*leaves: Tensor) -> list[Tensor]:
        outputs, output_skeleton = flatten(function(*rebuild(treedef, leaves)))
        skeletons.append(output_skeleton)
        return outputs

    recorder = recorder or Recorder()
    return _Recording(record(on_leaves, leaves, recorder), skeletons[0], tuple(recorder.callees))
