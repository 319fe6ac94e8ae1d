"""What a recording holds. Two tapes are equal only if they compute the same thing."""

from __future__ import annotations

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

_LARGE_BYTES = 2**15
#: The bytes last copied from each large storage, which the tapes that hold them share.
last_copies: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()


class NotCompilable(Exception):
    """The error of a function that has to run in torch. The message says why."""

    operator: str | None = None  #: the one whose rule has refused, if that is the cause


class CatchesFactorisation(NotCompilable):
    """The error of a function that catches a factorisation's error, where native code has none."""


class CompilerFault(NotCompilable):
    """The error of a function that ought to have compiled, where the compiler is at fault."""

    BLAME = "That is a fault of pyro_samplers, and not of the model"

    def __str__(self) -> str:
        return f"{super().__str__()}. {self.BLAME}"


class View(NamedTuple):
    """A tensor that depends on the inputs, or on chance."""

    storage: int
    storage_size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Data(NamedTuple):
    """A copy of a tensor that depends neither on the inputs nor on chance."""

    content: bytes
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> Data:
        values = tensor.numpy(force=True)
        if 0 in values.strides:
            values = values[tuple(slice(None if stride else 1) for stride in values.strides)]
        if values.nbytes >= _LARGE_BYTES and _is_uniform(values):  # as the gradient of a sum is
            values = values[(slice(1),) * values.ndim]
        if not values.flags.forc:
            values = np.ascontiguousarray(values)
        strides = [
            stride // values.itemsize * (size > 1)
            for size, stride in zip(values.shape, values.strides, strict=True)
        ]
        return Data(_copied(values, tensor), values.dtype.str, tuple(tensor.shape), tuple(strides))

    def values(self) -> np.ndarray:
        flat = np.frombuffer(self.content, self.dtype)
        return as_strided(flat, self.shape, [flat.itemsize * stride for stride in self.strides])


def _is_uniform(values: np.ndarray) -> bool:
    first = values.flat[0]  # not zero, which has a sign
    return bool(first and (values.flat[:64] == first).all() and (values == first).all())


def _copied(values: np.ndarray, tensor: torch.Tensor) -> bytes:
    """The bytes of a tensor, shared with its last copy if it is large and unchanged.

    Comparing is much faster than copying and hashing.
    """
    if values.nbytes < _LARGE_BYTES:
        return values.tobytes("A")
    storage = tensor.untyped_storage()
    last = last_copies.get(storage, b"")
    if len(last) != values.nbytes or not last.startswith(values.ravel("A").data):
        last = last_copies[storage] = values.tobytes("A")
    return last


def comparable(value: float) -> float | Data:
    """A number in a form that tells -0.0 from 0.0, and in a tuple makes NaN equal to itself."""
    if value == 0 and math.copysign(1, value) < 0:
        return Data(np.float64(value).tobytes(), np.dtype(float).str, (), ())
    return value if value == value else math.nan


class Operation(NamedTuple):
    name: str
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    outputs: tuple[View | None, ...]
    minds_ties: bool = True  # whether a decision must come out as in torch


class NeverTies(NamedTuple):
    """A promise that what a storage now holds ties with probability zero."""

    storage: int


class Call(NamedTuple):
    """A call of a function that is compiled already. The tape knows it only by a number."""

    callee: int
    args: tuple[View | Data, ...]
    outputs: tuple[View, ...]


class Loop(NamedTuple):
    passes: View | Data
    initial: tuple[View | Data, ...]
    carried: tuple[View, ...]  # stand for the carry inside the body
    body: tuple[Any, ...]
    updated: tuple[View | Data, ...]
    finished: View | Data | None
    row: tuple[View | Data, ...]
    final: tuple[View, ...]
    rows: tuple[View, ...]


Entry = Operation | NeverTies | Call | Loop


class Tape(NamedTuple):
    inputs: tuple[View, ...]
    entries: tuple[Entry, ...]
    outputs: tuple[View | Data, ...]
    is_cold: bool = False  #: whether it runs too briefly to repay optimising


def without_data(part: Any) -> Any:
    """A tape, or a part of one, with only the type and the layout of each tensor of data."""
    if type(part) is Data:
        return part[1:]
    return tuple(
        [x if type(x) is View or not isinstance(x, tuple) else without_data(x) for x in part]
    )
