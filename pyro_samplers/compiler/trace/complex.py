"""Complex arithmetic and short Fourier transforms, in real operators that have rules.

A complex tensor is a view of pairs of reals, so no tape has a complex dtype.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

# A transform is a product with its matrix up to here. Beyond, a call back to torch is faster.
_LONGEST_PRODUCT = 256


def as_real(x: Tensor) -> Tensor:
    """A real tensor itself, or a complex one with a last axis for its two parts."""
    if not x.is_complex():
        return x
    if not x.is_conj():
        return torch.view_as_real(x)
    parts = torch.view_as_real(x._conj())
    return parts * parts.new_tensor([1.0, -1.0])


def in_real_terms(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an operator on complex numbers as a new tensor, or NotImplemented."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    is_complex = name == "_fft_r2c" or any(x.is_complex() for x in tensors)
    if name not in _FORMS or not is_complex or kwargs.keys() - {"memory_format"}:
        return NotImplemented
    return _FORMS[name](*args)


def _pairs(*operands: Any) -> list[Tensor]:
    """Numbers or tensors as pairs of reals, in the dtype of their result."""
    dtype = torch.result_type(operands[0], operands[-1])
    real = dtype.to_real()
    tensors = [x if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype) for x in operands]
    return [
        (as_real(x) if x.is_complex() else torch.stack([x, torch.zeros_like(x)], -1)).to(real)
        for x in tensors
    ]


def _joined(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.clone(memory_format=torch.contiguous_format))


def _multiply(left: Any, right: Any) -> Tensor:
    (a, b), (c, d) = (x.unbind(-1) for x in _pairs(left, right))
    return _joined(torch.stack([a * c - b * d, a * d + b * c], -1))


def _transform(operator: Any, x: Tensor, dims: list[int], *options: Any) -> Any:
    if len(dims) > 1 or not 0 < x.shape[dims[0]] <= _LONGEST_PRODUCT:
        return NotImplemented
    with torch._C._DisableTorchDispatch():
        matrix, gives_complex = _matrix(operator, x.shape[dims[0]], x.is_complex(), *options)
    rows = as_real(x.movedim(dims[0], -1)).flatten(x.dim() - 1)
    result = rows @ matrix.to(rows.dtype)
    return (_joined(result.unflatten(-1, (-1, 2))) if gives_complex else result).movedim(
        -1, dims[0]
    )


@lru_cache(maxsize=8)
def _matrix(operator: Any, size: int, is_complex: bool, *options: Any) -> tuple[Tensor, bool]:
    """The transform of each real unit vector, and whether those are complex."""
    units = torch.eye(size * (1 + is_complex), dtype=torch.float64)
    if is_complex:
        units = torch.view_as_complex(units.view(-1, size, 2))
    rows = operator(units, [1], *options)
    return as_real(rows).flatten(1).contiguous(), rows.is_complex()


_FORMS: dict[str, Callable[..., Any]] = {
    "clone": lambda x: _joined(as_real(x)),
    "copy": lambda to, x, *_: _joined(_pairs(to, x)[1]) if to.is_complex() else NotImplemented,
    "add": lambda *both: _joined(torch.add(*_pairs(*both))) if len(both) == 2 else NotImplemented,
    "mul": _multiply,
    **{
        name: partial(_transform, getattr(torch.ops.aten, name).default)
        for name in ("_fft_r2c", "_fft_c2r", "_fft_c2c")
    },
}
