"""Operators that copy elements to places that their shapes alone determine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir.arrays import Array, elementwise
from ..ir.nodes import where
from .rules import rule


@rule("clone", "_to_copy")
def clone(x: Array, **options: Any) -> Array:
    return x


@rule("copy", "fill")
def copy(target: Array, source: Any, non_blocking: bool = False) -> Array:
    return Array.of(source).expand(target.shape)


@rule("zero")
def zero(target: Array) -> Array:
    return Array.dense(target.shape)


def _put(target: Array, source: Array) -> None:
    """Fill a part of a new array."""
    target.place(source.expand(target.shape).cells())


@rule("cat")
def cat(parts: Sequence[Array], dim: int = 0) -> Array:
    parts = [part for part in parts if part.shape != (0,)] or parts[:1]  # torch skips those too
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    result, start = Array.dense(shape), 0
    for part in parts:
        _put(result.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]
    return result


@rule("stack")
def stack(parts: Sequence[Array], dim: int = 0) -> Array:
    return cat([part.unsqueeze(dim) for part in parts], dim)


@rule("flip")
def flip(x: Array, dims: Sequence[int]) -> Array:
    for dim in dims if x.ndim and x.size else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], step=-1)
    return x


@rule("constant_pad_nd")
def pad(x: Array, widths: Sequence[int], value: float = 0) -> Array:
    margins = {-1 - i: widths[2 * i : 2 * i + 2] for i in range(len(widths) // 2)}
    shape = [size + sum(margins.get(axis - x.ndim, ())) for axis, size in enumerate(x.shape)]
    inside = result = Array.full(shape, value)
    for axis, (before, after) in margins.items():
        length = max(x.shape[axis] + min(before, 0) + min(after, 0), 0)
        x = x.narrow(axis, max(-before, 0), length)
        inside = inside.narrow(axis, max(before, 0), length)
    _put(inside, x)
    return result


@rule("select_backward")
def select_backward(grad: Array, shape: Sequence[int], dim: int, position: int) -> Array:
    result = Array.dense(shape)
    _put(result.select(dim, position), grad)
    return result


@rule("slice_backward")
def slice_backward(
    grad: Array, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> Array:
    result, taken = Array.dense(shape), range(shape[dim])[start:end:step]
    _put(result.narrow(dim, taken.start, len(taken), step), grad)
    return result


def diagonal(x: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    others = [axis for axis in range(x.ndim) if axis not in (dim1 % x.ndim, dim2 % x.ndim)]
    x = x.permute([*others, dim1, dim2] if offset >= 0 else [*others, dim2, dim1])
    length = max(min(x.shape[-2], x.shape[-1] - abs(offset)), 0)
    return x._replace(
        offset=x.offset + abs(offset) * x.strides[-1],
        shape=(*x.shape[:-2], length),
        strides=(*x.strides[:-2], sum(x.strides[-2:]) * (length > 1)),
    )


@rule("diagonal_backward")
def diagonal_backward(
    grad: Array, shape: Sequence[int], offset: int, dim1: int, dim2: int
) -> Array:
    result = Array.dense(shape)
    _put(diagonal(result, offset, dim1, dim2), grad)
    return result


@rule("diag_embed")
def diag_embed(x: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    shape = list(x.shape[:-1])
    for axis in sorted((dim1 % (x.ndim + 1), dim2 % (x.ndim + 1))):
        shape.insert(axis, x.shape[-1] + abs(offset))
    return diagonal_backward(x, shape, offset, dim1, dim2)


@rule("tril")
def tril(x: Array, offset: int = 0) -> Array:
    return elementwise(where, np.tri(x.shape[-2], x.shape[-1], offset), x, 0.0)


@rule("triu")
def triu(x: Array, offset: int = 0) -> Array:
    return elementwise(where, np.tri(x.shape[-2], x.shape[-1], offset - 1), 0.0, x)


@rule("repeat")
def repeat(x: Array, counts: Sequence[int]) -> Array:
    x = x.expand((1,) * (len(counts) - x.ndim) + x.shape)
    pairs = list(zip(counts, x.shape, strict=True))
    tiled = x._replace(
        shape=tuple(size for pair in pairs for size in pair),
        strides=tuple(step for stride in x.strides for step in (0, stride)),
    )
    return tiled.reshape([count * size for count, size in pairs])
