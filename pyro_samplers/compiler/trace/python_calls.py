"""What a recording does where it needs Python: guards for branches, and calls back.

A guard holds a value that Python has seen to what it was. A call back runs one operator, or one
``autograd.Function``, in torch. Either may *miss*, and then ``guards`` evaluates the point anew.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, _SingleLevelFunction
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from ..callback import PYTHON_LOCK, Callback, Outcome
from ..code import Signature
from .complex import as_real, in_real_terms
from .precise import widened
from .recorder import Recorder, active_recorder, is_users, traits, unrecorded, users_line
from .tape import Call, CatchesFactorisation, Data, NotCompilable, Operation

_WORK_PER_CALL = 50_000  # as elements
_TORCH_APPLY = vars(torch._C._FunctionBase)["apply"]
# A hook below ``Function`` also sees an ``apply`` that was looked up long ago. From torch 2.14
# ``Function`` holds the C method itself, which never calls down.
_HOOKED: Any = Function if vars(Function)["apply"] is _TORCH_APPLY else _SingleLevelFunction
_Flat = Callable[..., list[Tensor]]
_patch_lock, _patchers = threading.Lock(), list[None]()


class PythonCalls:
    """The guards and calls back of the recordings of one function.

    Attributes:
        decisions: The line and the value of each guard in the first recording since ``reset``.
        reasons: Why each call back in it is needed.
        functions: The names of the user's subclasses of ``autograd.Function`` that were seen.
        opaque: Those of them that are to be called back.
        refused: The operators that are to be called back, as their rules refuse some form.
        guards_factorisations: Whether the function catches a factorisation's error.
    """

    def __init__(self) -> None:
        self.functions: set[str] = set()
        self.opaque: set[str] = set()
        self.refused: set[str | None] = set()
        self.guards_factorisations = False
        self.reset()

    def reset(self) -> None:
        self.decisions: list[tuple[str, Any]] = []
        self.reasons: dict[str, None] = {}
        self._first: Recorder | None = None

    def _is_first(self, recorder: Recorder) -> bool:
        self._first = self._first or recorder
        return recorder is self._first

    def learns_from(self, error: NotCompilable) -> bool:
        """Leave more to Python in the next recording, if that may avoid an error."""
        if isinstance(error, CatchesFactorisation) and not self.guards_factorisations:
            self.guards_factorisations = True
        elif error.operator not in (None, *self.refused):
            self.refused.add(error.operator)
        elif self.functions - self.opaque:
            self.opaque |= self.functions
        else:
            return False
        return True

    def guard(self, recorder: Recorder, tensor: Tensor) -> Any:
        """The number in a varying tensor, or None if it is not likely to come again."""
        value = recorder.copy(tensor).item()
        if isinstance(value, float) and math.isfinite(value) and not value.is_integer():
            return None
        with recorder:
            holds = tensor == value if value == value else tensor != tensor
        recorder.entries.append(Operation("guard", (recorder.track(holds),), (), ()))
        if self._is_first(recorder):
            self.decisions.append((users_line(), value))
        return value

    def operator(self, recorder: Recorder, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator that has no rule for these arguments, or NotImplemented."""
        name, _, is_random, mutates, _ = traits(operator)
        written = [x.alias_info and x.alias_info.is_write for x in operator._schema.arguments]
        if is_random or any(written[1:]) or torch.Tag.inplace_view in operator.tags:
            return NotImplemented
        if name in ("view", "_neg_view", "set"):  # a copy is no substitute for these
            return NotImplemented
        with recorder:
            result = in_real_terms(name, args, kwargs)
        if result is NotImplemented:
            result = self._operator_called_back(recorder, operator, args, kwargs)
        if not mutates or result is NotImplemented:
            return result
        if not isinstance(args[0], Tensor) or args[0].is_conj():
            return NotImplemented
        with recorder:
            as_real(args[0]).copy_(as_real(result))
        return args[0]

    def _operator_called_back(self, recorder: Recorder, operator: Any, *arguments: Any) -> Any:
        name, _, _, mutates, _ = traits(operator)
        leaves, spec = tree_flatten(arguments)
        is_complex = {n: x.is_complex() for n, x in enumerate(leaves) if recorder.varies(x)}
        with recorder:
            inputs = [as_real(leaves[n]) for n in is_complex]
        constants = [None if n in is_complex else _snapshot(x) for n, x in enumerate(leaves)]

        def run(constants: list[Any], *inputs: Tensor) -> Any:
            leaves = list(constants)
            for n, x in zip(is_complex, inputs, strict=True):
                leaves[n] = torch.view_as_complex(x) if is_complex[n] else x
            args, kwargs = tree_unflatten(leaves, spec)
            return operator(args[0].clone() if mutates else args[0], *args[1:], **kwargs)

        def flat(result: Any) -> list[Tensor]:
            found = [result] if isinstance(result, Tensor) else result
            return [as_real(x) for x in found if x is not None]

        result = _tried(recorder, partial(run, constants), inputs)
        if not all(x is None or _is_dense(x) for x in tree_leaves(result)):
            return NotImplemented
        is_wide = not name.startswith("convolution")  # torch has fast ones only in float32
        wide = list(map(_widened, constants)) if is_wide else constants
        callee = _Part(
            lambda *inputs: flat(run(wide, *inputs)),
            Signature.of(inputs, flat(result)),
            [widened(x.dtype) if is_wide else x.dtype for x in inputs],
            f"the operator {name} has no native version{users_line()}",
            (operator, *is_complex.items(), *map(_identity, constants)),
        )
        outputs = iter(self._note(recorder, callee, inputs, flat(result)))

        def replaced(x: Tensor | None) -> Tensor | None:
            if x is None:
                return None
            return torch.view_as_complex(next(outputs)) if x.is_complex() else next(outputs)

        return tree_map(replaced, result)

    def function(
        self, recorder: Recorder, function: _Flat, inputs: Sequence[Tensor], name: str, key: Any
    ) -> list[Tensor]:
        """The results of the user's own code, which is given the dtypes that it was written for."""
        with unrecorded():
            outputs = _tried(recorder, function, inputs)
            # With the results in its key, a varying value that it reads on the side shows.
            callee = _Part(
                function,
                Signature.of(inputs, outputs),
                [x.dtype for x in inputs],
                f"{name} does not compile{users_line()}",
                (key, *map(_identity, outputs)),
                is_own=True,
            )
            return self._note(recorder, callee, inputs, outputs)

    def _note(
        self, recorder: Recorder, callee: _Part, inputs: Sequence[Tensor], outputs: list[Tensor]
    ) -> list[Tensor]:
        outputs = [x.detach().clone(memory_format=torch.contiguous_format) for x in outputs]
        number = recorder.callees.setdefault(callee, len(recorder.callees))
        given = recorder.describe(list(inputs))
        recorder.entries.append(Call(number, given, tuple(map(recorder.track, outputs))))
        if self._is_first(recorder):
            self.reasons[callee.reason] = None
            self.decisions.append((users_line(), [x.shape for x in outputs]))
        return outputs


class _Part(Callback):
    """A call back for a part of a function. It misses if it raises, or gives other shapes.

    The whole function then meets that error in torch, and may catch it.
    """

    def __init__(
        self,
        function: _Flat,
        signature: Signature,
        dtypes: list[torch.dtype],
        reason: str,
        key: Hashable,
        is_own: bool = False,
    ) -> None:
        work = _WORK_PER_CALL + sum(map(math.prod, signature.input_shapes))
        super().__init__(signature, None, dtypes, reason, work * (100 if is_own else 1))
        self._function, self._key = function, (key, signature)
        self._lock = PYTHON_LOCK if is_own else nullcontext()
        self.rounds = torch.float32 in dtypes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Part) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def compute(self, inputs: list[Tensor], tried: int) -> Sequence[Tensor] | Outcome:
        def attempt() -> list[Tensor] | None:
            try:
                return self._function(*inputs)
            except Exception:
                return None

        with self._lock:
            outputs = self._timed(attempt)
        is_alike = outputs is not None and self._fits(outputs)
        return outputs if is_alike and all(map(_fits_a_double, outputs)) else Outcome.MISSED


@contextmanager
def functions_intercepted() -> Iterator[None]:
    """A context in which recordings see each ``autograd.Function``, as no mode of torch's does."""
    with _patch_lock:
        _HOOKED.apply = classmethod(_intercepted)
        _patchers.append(None)
    try:
        yield
    finally:
        with _patch_lock:
            _patchers.pop()
            if not _patchers:
                _HOOKED.apply = _TORCH_APPLY


def _intercepted(cls: Any, *args: Any, **kwargs: Any) -> Any:
    recorder, call = active_recorder(), None
    if recorder and recorder.python and is_users(cls.__module__) and not kwargs:
        with unrecorded():
            places = [n for n, x in enumerate(args) if isinstance(x, Tensor) and recorder.varies(x)]
            recorder.python.functions.update([_name(cls)] if places else [])
            if places and _name(cls) in recorder.python.opaque:
                call = _FunctionCall(recorder, cls, args, places)
    if call is None:
        return _apply(cls, *args, **kwargs)
    outputs = _CalledBack.apply(call, *[args[n] for n in places])
    return outputs[0] if call.is_lone else outputs


def _name(cls: type) -> str:
    """What stays the same if a model defines a class anew in each call."""
    return f"{cls.__module__}.{cls.__qualname__}"


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, cls).apply(*args, **kwargs)  # type: ignore[misc]


class _FunctionCall:
    """One call of an ``autograd.Function``, as two functions of its varying arguments."""

    def __init__(self, recorder: Recorder, cls: Any, args: Any, places: list[int]) -> None:
        self._cls, self._places = cls, places
        self._needs = [args[n].requires_grad and torch.is_grad_enabled() for n in places]
        self._constants = [None if n in places else _snapshot(x) for n, x in enumerate(args)]
        self._last = threading.local()  # the forward pass, which the backward one need not repeat
        self.name = f"the autograd.Function {cls.__name__}"
        self.key = _name(cls), *self._needs, *map(_identity, self._constants)
        self.is_lone, self.is_differentiable = True, list[bool]()
        if any(recorder.varies(tree_leaves(x)) for n, x in enumerate(args) if n not in places):
            recorder.give_up(f"{self.name} is given varying values inside another argument")

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        args = list(self._constants)
        with torch.inference_mode(False), torch.enable_grad():
            for n, x, needs in zip(self._places, inputs, self._needs, strict=True):
                args[n] = x.clone().requires_grad_(needs)
            result = _apply(self._cls, *args)
        self.is_lone = isinstance(result, Tensor)
        outputs = [result] if self.is_lone else list(result)
        self.is_differentiable = [x.requires_grad for x in outputs]
        self._last.graph = inputs, [args[n] for n in self._places], outputs
        return outputs

    def backward(self, *given: Tensor) -> list[Tensor]:
        inputs, grads = given[: len(self._places)], given[len(self._places) :]
        last = getattr(self._last, "graph", None)
        if last is None or not all(map(torch.equal, inputs, last[0])):
            self.forward(*inputs)
        (_, leaves, outputs), self._last.graph = self._last.graph, None
        pairs = [(x, grad) for x, grad in zip(outputs, grads, strict=True) if x.requires_grad]
        outputs, weights = zip(*pairs, strict=True)
        leaves = [x for x in leaves if x.requires_grad]
        return list(torch.autograd.grad(outputs, leaves, weights, materialize_grads=True))


class _CalledBack(Function):
    """What a recording has in the place of an opaque function."""

    @staticmethod
    def forward(ctx: Any, call: _FunctionCall, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.recorder = call, active_recorder()
        ctx.save_for_backward(*inputs)
        outputs = ctx.recorder.python.function(
            ctx.recorder, call.forward, inputs, call.name, call.key
        )
        flags = zip(outputs, call.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*[x for x, flag in flags if not flag])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call, recorder, inputs = ctx.call, ctx.recorder, (*ctx.saved_tensors, *grads)
        if torch.is_grad_enabled():
            recorder.give_up(f"it needs the second derivative of {call.name}")
        key = call.key, "backward"
        found = iter(recorder.python.function(recorder, call.backward, inputs, call.name, key))
        return None, *[next(found) if needs else None for needs in ctx.needs_input_grad[1:]]


def _tried(recorder: Recorder, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """A function's result at the point of the recording."""
    try:
        return function(*[recorder.copy(x.detach()) for x in inputs])
    except Exception:
        recorder.fail("it catches an error that a varying value causes")  # if it goes on
        raise


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _fits_a_double(x: Tensor) -> bool:
    return x.dtype != torch.int64 or not (np.abs(x.numpy()) > 2**53).any()


def _snapshot(value: Any) -> Any:
    """Data as they are now, like those on a tape."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return widened(value)
    return value.to(widened(value.dtype)) if isinstance(value, Tensor) else value


def _identity(value: Any) -> Hashable:
    """What is equal only for equal constants. Their holder keeps other objects' ids from reuse."""
    if isinstance(value, Tensor) and not _is_dense(value):
        entries = value.to_sparse_coo().coalesce()
        return value.layout, value.shape, _identity((entries.indices(), entries.values()))
    if isinstance(value, Tensor):
        return Data.of(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple | dict):
        return tuple(map(_identity, value.items() if isinstance(value, dict) else value))
    if isinstance(value, int | float | complex | str | torch.device):
        return repr(value)
    return value if callable(value) and isinstance(value, Hashable) else id(value)
