"""Runs a torch function as native code does: in float64, whatever dtypes it is written in.

The function sees its own tensors, unchanged. Each operator on a varying value is repeated on a
float64 copy, and a decision that can tie is copied from the original. So the result owes nothing
to the recorder, the rules or LLVM.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..pytrees import flatten, map_leaves
from .dispatch import DispatchMode
from .recorder import SHAPE_ONLY, UNINITIALISED, traits
from .ties import Operand, gives_continuous, is_product, marks_going_to, rounds, ties, unwrapped

Result = TypeVar("Result")


def precisely(function: Callable[[Tensor], Result], argument: Tensor) -> tuple[Result, Result]:
    """A function's result as torch rounds it, and without that rounding.

    The result and the argument must be float64.
    """
    mode = _Float64Copies()
    argument = argument.clone()
    mode.follow(unwrapped(argument))
    with mode, marks_going_to(mode.mark_continuous):
        found = function(argument)
        copies = map_leaves(Tensor.clone, found)
    for leaf in map(unwrapped, flatten(copies)[0]):
        leaf.copy_(mode.copy_of(leaf))
    return found, copies


@dataclass
class _Copy:
    flat: Tensor  # the whole storage
    dtype: torch.dtype  # of the original
    is_continuous: bool = False


class _Float64Copies(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._copies: WeakKeyDictionary[Any, _Copy] = WeakKeyDictionary()

    def follow(self, tensor: Tensor) -> _Copy:
        """Count a tensor as varying, with a copy that starts from what it holds."""
        if (copy := self._find(tensor)) is None:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.detach().as_strided((size,), (1,), 0)
            copy = _Copy(whole.to(widened(tensor.dtype), copy=True), tensor.dtype)
            self._copies[tensor.untyped_storage()] = copy
        return copy

    def mark_continuous(self, tensor: Tensor) -> None:
        if copy := self._find(tensor):
            copy.is_continuous = True

    def copy_of(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.copy_of(item) for item in value]
        if isinstance(value, torch.dtype):
            return widened(value)
        if not isinstance(value, Tensor):
            return value
        if (copy := self._find(value)) is None:
            return value.detach().to(widened(value.dtype))
        return copy.flat.as_strided(value.shape, value.stride(), value.storage_offset())

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name, is_view, is_random, mutates, _ = traits(operator)
        tensors = _tensors([*args, *kwargs.values()])
        if name == "_linalg_check_errors":  # a factorisation may fail in float32 alone
            return operator(*self.copy_of(args), **kwargs)
        if is_view or name in SHAPE_ONLY or name in UNINITIALISED:
            return operator(*args, **kwargs)
        if not any(map(self._find, tensors)):
            return operator(*args, **kwargs)
        written = _tensors([kwargs.get("out", args[0])]) if mutates else []
        for tensor in written:
            self.follow(tensor)
        result = operator(*args, **kwargs)
        outputs = written or _tensors([result])
        if not outputs:
            return result
        floats = [x for x in tensors if x.is_floating_point()]
        decides = rounds(name, kwargs) or not all(x.is_floating_point() for x in outputs)
        has_floats = floats or any(isinstance(arg, float) for arg in args)
        is_continuous = any(self._operand(x).is_continuous for x in floats)
        can_tie = has_floats and not (ties.are_ignored or is_continuous or "linalg" in name)
        is_kept = is_random or (can_tie and rounds(name, kwargs))
        operands = [self._operand(x) for x in (tensors if is_product(name) else floats)]
        stays = not (decides or ties.are_ignored) and gives_continuous(name, operands, args)
        repeated = outputs if is_kept else self._repeated(operator, args, kwargs, outputs, floats)
        for output, value in zip(outputs, repeated, strict=True):
            is_decided = can_tie and not output.is_floating_point()
            copy = self._assign(
                output, output if is_decided or value.shape != output.shape else value
            )
            is_whole = output.numel() == len(copy.flat)
            copy.is_continuous = stays and (is_whole or copy.is_continuous)
        return result

    def _assign(self, tensor: Tensor, value: Tensor) -> _Copy:
        """Make ``value`` the copy of an operator's output."""
        storage, size = tensor.untyped_storage(), tensor.numel()
        is_new = value is not tensor and storage not in self._copies and not value.storage_offset()
        is_alike = value.stride() == tensor.stride() and value.dtype == widened(tensor.dtype)
        if is_new and is_alike and storage.nbytes() == tensor.nbytes:  # which saves two passes
            self._copies[storage] = _Copy(value.as_strided((size,), (1,)), tensor.dtype)
        else:
            self.follow(tensor)
            self.copy_of(tensor).copy_(value)
        return self._copies[storage]

    def _repeated(
        self, operator: Any, args: Any, kwargs: Any, outputs: list[Tensor], floats: list[Tensor]
    ) -> list[Tensor]:
        """The operator's outputs in float64, or the originals where it has no such form."""
        args = self.copy_of(args)
        kwargs = {key: self.copy_of(value) for key, value in kwargs.items()}
        if not floats and torch.Tag.pointwise in operator.tags and outputs[0].is_floating_point():
            args = [x.double() if isinstance(x, Tensor) else x for x in args]  # as in k / 10
        try:
            return _tensors([operator(*args, **kwargs)]) or outputs
        except (RuntimeError, IndexError):
            return outputs

    def _find(self, tensor: Tensor) -> _Copy | None:
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        copy = self._copies.get(storage)
        # NumPy may have written to a storage that it shares, which torch then cannot resize.
        is_current = copy and copy.dtype == tensor.dtype and storage.resizable()
        return copy if is_current else None

    def _operand(self, tensor: Tensor) -> Operand:
        if copy := self._find(tensor):
            return Operand(copy.is_continuous)
        return Operand(False, partial(_nonzero, tensor))


def _nonzero(tensor: Tensor) -> Any:
    return (tensor.detach().to_dense() != 0).numpy(force=True)


def widened(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.complex128
        if dtype.is_complex
        else torch.float64
        if dtype.is_floating_point
        else dtype
    )


def _tensors(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _tensors(value)
        elif isinstance(value, Tensor) and value.layout is torch.strided:
            found.append(value)
    return found
