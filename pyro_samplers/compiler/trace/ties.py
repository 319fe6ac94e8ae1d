"""Which values can tie in a comparison, so that their last bit may decide it.

Arithmetic is done in float64 and in any order. That is harmless where a result changes smoothly,
but a *decision* (a comparison, a rounding or a choice of index) must come out as in torch if its
operands can be equal. They cannot if one is *continuous*: it takes no one value with positive
probability. A value counts as continuous only if it was marked so, or comes from such values by
operators that are known to keep them so.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

#: Decisions whose results are floats. Any operator from floats to integers or truths is one too.
ROUNDINGS = {*"floor ceil trunc round frac remainder fmod floor_divide sign sgn heaviside".split()}
ROUNDINGS |= {"threshold", "hardshrink"}

_SUMS = {*"add sub rsub addmm addmv baddbmm addcmul addcdiv logaddexp".split()}
_PRODUCTS = {"mul", "div", "pow"}
_MATRIX_PRODUCTS = {"mm", "mv", "dot", "bmm"}
_ONE_TO_ONE = {
    *"clone _to_copy cat stack flip repeat index index_select gather where maximum minimum".split(),
    *"sum mean prod cumsum cumprod logsumexp amax amin _softmax _log_softmax".split(),
    *"neg abs reciprocal sqrt rsqrt exp exp2 expm1 log log1p log2 log10 logit sigmoid".split(),
    *"softplus log_sigmoid_forward sin cos tan tanh atan erf erfc lgamma digamma".split(),
}


class _State(threading.local):
    are_ignored = False
    #: Takes note of a continuous tensor, while a function is recorded or run in float64.
    mark: Callable[[Tensor], None] | None = None


ties = _State()


class Operand(NamedTuple):
    """What is known of one tensor of floats that an operator takes, or of any in a product."""

    is_continuous: bool
    data: Callable[[], np.ndarray] | None = None  #: gives its values, if they do not vary


def continuous(value: Tensor) -> Tensor:
    """Promise that a value, and all that shares its storage, ties with probability zero."""
    if ties.mark is not None:
        ties.mark(unwrapped(value))
    return value


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor that ``torch.vmap`` and ``torch.func.grad`` compute on."""
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor


@contextmanager
def marks_going_to(mark: Callable[[Tensor], None]) -> Iterator[None]:
    before, ties.mark = ties.mark, mark
    try:
        yield
    finally:
        ties.mark = before


def ties_ignored() -> AbstractContextManager[None]:
    """A context in which decisions go by the float64 values, as either side of a tie will do."""
    return ties_minded(False)


@contextmanager
def ties_minded(is_so: bool = True) -> Iterator[None]:
    before, ties.are_ignored = ties.are_ignored, not is_so
    try:
        yield
    finally:
        ties.are_ignored = before


def resolution(dtype: torch.dtype) -> float:
    """The spacing of floats at 1 in the arithmetic that is being recorded or done."""
    return torch.finfo(dtype if ties.mark is None else torch.float64).eps


def as_if_precise() -> AbstractContextManager[None]:
    """A context in which torch runs the very operators that a recording holds."""
    return marks_going_to(lambda _: None)


def rounds(name: str, keywords: dict[str, Any]) -> bool:
    return name in ROUNDINGS or keywords.get("rounding_mode") is not None


def is_product(name: str) -> bool:
    return name in _PRODUCTS or name in _MATRIX_PRODUCTS


def gives_continuous(name: str, operands: Sequence[Operand], args: Sequence[Any]) -> bool:
    """Whether the floats that an operator gives are continuous, unless it ``rounds``."""
    if not any(operand.is_continuous for operand in operands):
        return False
    others = [operand.data for operand in operands if not operand.is_continuous]
    if is_product(name):  # a zero would make the product zero
        if any(isinstance(arg, int | float) and arg == 0 for arg in args):
            return False
        return all(data and not _has_zeros(data(), name in _MATRIX_PRODUCTS) for data in others)
    return name in _SUMS or (name in _ONE_TO_ONE and not others)


def _has_zeros(data: np.ndarray, whole_lines: bool) -> bool:
    if not whole_lines or not data.ndim:
        return not data.all()
    return not all(data.any(axis).all() for axis in range(data.ndim)[-2:])
