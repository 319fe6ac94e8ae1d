"""Run a torch function and note each operator that touches a value derived from its inputs.

Dependence is tracked by storage. Views therefore need no entries, and whatever is computed from
data alone simply runs and enters the tape as data.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from ..collector import collector_paused
from ..operators import RULES
from ..progress import report
from .dispatch import DispatchMode
from .graph_breaks import GraphBreakWatch
from .rng import call_with
from .tape import Data, Entry, NeverTies, NotCompilable, Operation, Tape, View, comparable
from .ties import marks_going_to, ties

if TYPE_CHECKING:
    from .python_calls import PythonCalls

MAX_OPERATIONS = 250_000  # about as many as fit into the translator's limit
MAX_TENSOR_BYTES = 2**29

#: Operators with no rule, in terms of others.
DECOMPOSITIONS: ChainMap[Any, Callable[..., Any]] = ChainMap({}, decomposition_table)

DTYPES = {torch.float64, torch.float32, torch.int64, torch.int32, torch.bool}
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
SHAPE_ONLY |= {"is_same_size", "_linalg_check_errors"}
UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
#: The operators that give a Python number, each with a function that gives it as a tensor.
_TO_PYTHON: dict[str, Callable[..., Tensor]] = {
    "_local_scalar_dense": lambda x: x.as_strided((), ()),
    "is_nonzero": lambda x: x.ne(0).all(),
    "equal": lambda x, y: x.eq(y).all(),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LIBRARIES = {"pyro_samplers", "torch", "pyro", "numpy", "scipy", *sys.stdlib_module_names}
_local = threading.local()


class _Traits(NamedTuple):
    name: str
    is_view: bool
    is_random: bool
    mutates: bool
    is_composite: bool


@cache
def traits(operator: Any) -> _Traits:
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten":
        name = f"{operator.namespace}::{name}"
    aliases = operator.is_view or torch.Tag.inplace_view in operator.tags or name == "_unsafe_view"
    disguises = name in ("resize_", "resize_as_", "set_", "_neg_view")
    disguises |= operator is torch.ops.aten.view.dtype
    return _Traits(
        name if name in RULES else name.removesuffix("_"),  # in place or not, one rule serves
        aliases and not disguises,
        torch.Tag.nondeterministic_seeded in operator.tags,
        operator._schema.is_mutable,
        torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE),
    )


class Recorder(DispatchMode):
    def __init__(self, python: PythonCalls | None = None) -> None:
        super().__init__()
        self.python = python  #: what adds guards and calls back, if those are allowed
        self._is_decomposing = False
        self.entries: list[Entry] = []
        self.callees: dict[Any, int] = {}  #: the compiled functions called, with their numbers
        self.authors: set[CodeType] = set()  #: the user's functions seen on the stack
        self.failure: str | None = None
        self.is_cold = False
        self.factorisations: dict[str, None] = {}  #: the lines at which torch might have raised
        self.failing_factorisation: str | None = None  #: one of them, which is to raise
        self.seen: set[int] = set()  #: the storages tracked or described since it was cleared
        # By the ids of the live storages, as a WeakKeyDictionary takes several times as long.
        self._storages: dict[int, int] = {}
        self._watchers: dict[int, ref[Any]] = {}
        self._storage_count = self._operation_count = 0
        self.data: dict[Data, Data] = {}  #: each distinct tensor of data on the tape
        self._generator = torch.Generator()

    def fail(self, reason: str) -> None:
        """Note why the function cannot compile, without raising, as it might catch that."""
        if self._is_decomposing:  # the user knows the operator, but not its parts
            raise NotCompilable(reason)
        self.failure = self.failure or reason + users_line()

    def give_up(self, reason: str) -> None:
        """Note a failure and raise it, since the rest of so large a function would take long."""
        self.fail(reason)
        raise NotCompilable(reason)

    def storage_index(self, tensor: Tensor) -> int | None:
        """The number of a varying tensor's storage, or None for data."""
        is_strided = tensor.layout is torch.strided
        return self._storages.get(id(tensor.untyped_storage())) if is_strided else None

    def varies(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.layout is torch.strided and id(value.untyped_storage()) in self._storages
        return isinstance(value, (list, tuple)) and any(map(self.varies, value))

    def copy(self, tensor: Tensor) -> Tensor:
        """A dense copy, made inside ``unrecorded``."""
        return tensor.clone(memory_format=torch.contiguous_format)

    def track(self, tensor: Tensor) -> View:
        """Describe a tensor, which from now on counts as varying."""
        storage = tensor.untyped_storage()
        key, dtype = id(storage), tensor.dtype
        index = self._storages.get(key)
        if index is None:
            index = self._storages[key] = self._storage_count
            self._watchers[key] = ref(storage, partial(self._storages.pop, key))
            self._storage_count += 1
        self.seen.add(index)
        if dtype not in DTYPES or not tensor.is_cpu:
            self.fail(f"it computes in {dtype} on {tensor.device}")
        size, offset = storage.nbytes() // dtype.itemsize, tensor.storage_offset()
        return tuple.__new__(View, (index, size, offset, (*tensor.shape,), tensor.stride(), dtype))

    def describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if self.varies(value):
                return self.track(value)
            if not value.is_cpu or value.layout is not torch.strided or value.is_complex():
                return self.fail(f"it uses a {value.layout} {value.dtype} tensor on {value.device}")
            if min(value.nbytes, value.untyped_storage().nbytes()) > MAX_TENSOR_BYTES:
                self.give_up(f"it has a data tensor of more than {MAX_TENSOR_BYTES >> 20} MiB")
            data = Data.of(value)
            return self.data.setdefault(data, data)
        if isinstance(value, list | tuple):
            return tuple([self.describe(item) for item in value])
        if isinstance(value, float):
            return comparable(value)
        if isinstance(value, torch.Generator):
            self.fail("it draws from a generator of its own")
        return value

    def mark_continuous(self, tensor: Tensor) -> None:
        with unrecorded():
            if self.varies(tensor):
                self.entries.append(NeverTies(self.track(tensor).storage))

    @contextmanager
    def nested(self) -> Iterator[list[Entry]]:
        """Collect the entries of a loop's body apart."""
        outer, self.entries = self.entries, []
        yield self.entries
        self.entries = outer

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch._C._is_torch_function_mode_enabled():  # as under TorchScript; it would watch us
            with torch._C.DisableTorchFunction():
                return self.__torch_dispatch__(operator, types, args, kwargs)
        kwargs = kwargs or {}
        name, is_view, is_random, mutates, is_composite = traits(operator)
        if is_composite and not self.failure:
            # Autograd splits these up unless it is bypassed, and some pass for views but copy.
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if name == "_linalg_check_errors" and not self.failure and self.varies(args):
            return self._note_factorisation(operator, args, kwargs)
        if is_view or self.failure or name in SHAPE_ONLY:
            return self._call(is_random, operator, args, kwargs)
        if name in UNINITIALISED:
            return operator(*args, **kwargs).zero_()  # so that equal programs give equal tapes
        if is_random and getattr(_local, "draws_repeat", False) and not kwargs.get("generator"):
            if not self.varies([args, *kwargs.values()]):
                return operator(*args, **kwargs)
            self.fail("it draws with a fixed seed from a distribution that varies")
        if not (is_random or self.varies(args) or (kwargs and self.varies(list(kwargs.values())))):
            return operator(*args, **kwargs)
        if name not in RULES or "out" in kwargs:
            return self._without_rule(name, operator, args, kwargs)
        if self.python and (
            name in self.python.refused or self._is_beyond_rules(name, args, kwargs)
        ):
            return self._without_rule(name, operator, args, kwargs)

        if mutates and not self.varies(args[0]):
            self._adopt(args[0])
        described = self.describe(args)
        keywords = tuple([(key, self.describe(value)) for key, value in kwargs.items()])
        result = self._call(is_random, operator, args, kwargs)
        tensors = result if isinstance(result, tuple | list) else (result,)
        outputs = tuple([None if tensor is None else self.track(tensor) for tensor in tensors])
        minds_ties = not (is_random or ties.are_ignored)
        self.entries.append(Operation(name, described, keywords, outputs, minds_ties))
        if self._operation_count % 64 == 0:
            report("recording")
            self.authors.update(frame.f_code for frame, _ in _users_frames())
        self._operation_count += 1
        if self._operation_count > MAX_OPERATIONS:
            self.give_up(f"it has more than {MAX_OPERATIONS:,} operations")
        return result

    def _note_factorisation(self, check: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Note the line of a factorisation that may fail.

        It raises only on request, as native code may succeed where float32 does not.
        """
        if self.python and self.python.guards_factorisations:
            with self:
                has_failed = bool(args[0].any())
            if has_failed:
                check(self.copy(args[0]), *args[1:], **kwargs)
            return
        line = users_line()
        self.factorisations[line] = None
        if line == self.failing_factorisation:
            raise torch.linalg.LinAlgError("A failure on request.")  # type: ignore[attr-defined]

    def _call(self, is_random: bool, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if is_random:
                return call_with(self._generator, operator, args, kwargs)
            return operator(*args, **kwargs)
        except (RuntimeError, IndexError):
            if not operator.is_view and self.varies(args):  # counts if the function goes on
                self.fail("it catches an error that a varying value causes")
            raise

    def _adopt(self, tensor: Tensor) -> None:
        """Make a data tensor a varying one, before a part of it is overwritten."""
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        everything = tensor.detach().as_strided((size,), (1,), 0)
        contents = self.describe(everything)
        self.entries.append(Operation("clone", (contents,), (), (self.track(everything),)))

    def _is_beyond_rules(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether an operator has complex or sparse operands, or a mask that decides its shape."""
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, complex) or (isinstance(arg, torch.dtype) and arg.is_complex):
                return True
            is_index = name in ("index", "index_put") and isinstance(arg, (list, tuple))
            for x in arg if isinstance(arg, (list, tuple)) else (arg,):
                if isinstance(x, Tensor) and (x.is_complex() or x.layout is not torch.strided):
                    return True
                if is_index and x is not None and x.dtype == torch.bool and self.varies(x):
                    return name == "index" or args[2].numel() > 1
        return False

    def _without_rule(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        python, result = None if self._is_decomposing else self.python, NotImplemented
        if name in _TO_PYTHON:
            if python and (value := self._guarded(python, name, args, kwargs)) is not None:
                return value
            branches = "" if python else "branches on a varying value, or "
            self.fail(f"it {branches}turns a varying value into a Python number")
            return operator(*args, **kwargs)
        if name not in RULES and operator in DECOMPOSITIONS and "out" not in kwargs:
            result = self._decomposed(operator, args, kwargs)
        if result is NotImplemented and python:
            result = python.operator(self, operator, args, kwargs)
        if result is not NotImplemented:
            return result
        self.fail(f"the operator {name} has no native version")
        return call_with(self._generator, operator, args, kwargs)

    def _guarded(self, python: PythonCalls, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "equal" and args[0].shape != args[1].shape:
            self.describe(args)
            return False
        with self:
            tensor = _TO_PYTHON[name](*args, **kwargs)
        return python.guard(self, tensor)

    def _decomposed(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operator's result by way of others that have rules, or NotImplemented."""
        if kwargs.get("dtype") in (torch.int64, torch.int32):
            return NotImplemented  # a decomposition may round at another step than its operator
        _, _, is_random, mutates, _ = traits(operator)
        start, outer, self._is_decomposing = len(self.entries), self._is_decomposing, True
        try:
            with self:
                result = DECOMPOSITIONS[operator](*args, **kwargs)
            is_lone = isinstance(result, Tensor) and not (is_random or mutates)
            if is_lone and result.dtype != self._call(False, operator, args, kwargs).dtype:
                result = NotImplemented
        except Exception:  # if the arguments are at fault, the operator raises too
            result = NotImplemented
        finally:
            self._is_decomposing = outer
        if self._operation_count > MAX_OPERATIONS:
            self.give_up(f"it has more than {MAX_OPERATIONS:,} operations")
        if result is NotImplemented and not mutates:
            del self.entries[start:]
        return result


def users_line() -> str:
    """The place that the recorded function has reached, outside the libraries that it calls."""
    lines = (f" ({frame.f_code.co_filename}, line {line})" for frame, line in _users_frames())
    return next(lines, "")


def _users_frames() -> Iterator[tuple[FrameType, int]]:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is globals() and frame.f_code.co_name == "record":
            break
        if is_users(frame.f_globals.get("__name__", "")):
            yield frame, line


def is_users(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES


def active_recorder() -> Recorder | None:
    return getattr(_local, "recorder", None)


def mark_cold() -> None:
    """Say that the function being recorded runs too briefly to repay optimising its code."""
    if recorder := active_recorder():
        recorder.is_cold = True


@collector_paused()
def record(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], recorder: Recorder
) -> Tape:
    """The tape of one call. It draws nothing from torch's global generator."""
    inputs = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in inputs]
    views = tuple(recorder.track(tensor) for tensor in inputs)
    outer, _local.recorder = active_recorder(), recorder
    try:
        with GraphBreakWatch(recorder), recorder, marks_going_to(recorder.mark_continuous):
            outputs = list(function(*inputs))
    finally:
        _local.recorder = outer
    tape = Tape(views, tuple(recorder.entries), recorder.describe(outputs), recorder.is_cold)
    if recorder.failure:
        raise NotCompilable(recorder.failure)
    return tape


@contextmanager
def draws_repeat(is_so: bool) -> Iterator[None]:
    """Say that the code inside seeds whatever it draws, so that a recording takes it for data."""
    outer, _local.draws_repeat = getattr(_local, "draws_repeat", False), is_so
    try:
        yield
    finally:
        _local.draws_repeat = outer


@contextmanager
def unrecorded() -> Iterator[None]:
    """Let the compiler itself look at tensors in the middle of a recording."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
