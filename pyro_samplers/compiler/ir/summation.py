"""Finds the order in which torch adds the terms of a sum or of a matrix product.

It depends on the processor and on the operands' layout, so it is found by trial. Among terms of
one, a huge term and its negative swallow all that is added to either before they meet. The result
then counts the terms outside the smallest partial sum that holds both.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrays import Shape

Layout = tuple[Shape, Shape]  # a shape and its strides
#: Gives every element of the result, from each term's two factors. A sum reads only the first.
Trial = Callable[[np.ndarray, np.ndarray], np.ndarray]

_HUGE = 2.0**100


class Term(NamedTuple):
    place: int
    is_fused: bool  #: whether it is a product that is added without being rounded


#: A term, or a tuple of orders whose totals are added from left to right.
Order = Term | tuple[Any, ...]


@lru_cache(maxsize=256)
def orders_of_sum(layout: Layout, axes: Shape, dtype: torch.dtype) -> Mapping[Order, np.ndarray]:
    """Each order, with a mask of the elements of the result that it gives."""
    x = _ones(layout, dtype)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]

    def trial(terms: np.ndarray, _: np.ndarray) -> np.ndarray:
        return x.copy_(torch.from_numpy(terms).reshape(shape)).sum(axes).numpy()

    return _orders(trial, int(np.prod(shape)), dtype)


@lru_cache(maxsize=256)
def orders_of_product(
    left: Layout, right: Layout, dtype: torch.dtype
) -> Mapping[Order, np.ndarray]:
    """As ``orders_of_sum``, for ``left @ right``."""
    a, b = _ones(left, dtype), _ones(right, dtype)

    def trial(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        b.copy_(torch.from_numpy(second[:, None] if b.dim() > 1 else second))
        product = torch.bmm if b.dim() > 2 else torch.matmul
        return product(a.copy_(torch.from_numpy(first)), b).numpy()

    return _orders(trial, a.shape[-1], dtype)


def _ones(layout: Layout, dtype: torch.dtype) -> Tensor:
    shape, strides = layout
    if all(stride or size == 1 for size, stride in zip(shape, strides, strict=True)):
        strides = tuple(stride or 1 for stride in strides)
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu").fill_(1)
    return torch.ones(shape, dtype=dtype, device="cpu")  # torch copies what is expanded


def _orders(trial: Trial, count: int, dtype: torch.dtype) -> dict[Order, np.ndarray]:
    ones, nudge = np.ones(count), torch.finfo(dtype).eps
    results: list[np.ndarray] = []

    @cache
    def outside(i: int, j: int) -> np.ndarray:
        terms = ones.copy()
        terms[[i, j]] = _HUGE, -_HUGE
        results.append(trial(terms, ones))
        return results[-1]

    @cache
    def is_fused(i: int, neighbour: int) -> np.ndarray:
        first, second = np.zeros(count), ones.copy()
        first[[i, neighbour]], second[i] = (1 + nudge, -1 - 2 * nudge), 1 + nudge
        results.append(trial(first, second) > 0)
        return results[-1]

    def order(places: Sequence[int], neighbour: int | None, element: int) -> Order:
        first, *rest = places
        groups: dict[float, list[int]] = {}
        for place in rest:
            groups.setdefault(-outside(first, place).flat[element], []).append(place)
        later = [groups[key] for key in sorted(groups)]
        neighbour = later[0][0] if later else neighbour
        term = Term(first, neighbour is not None and is_fused(first, neighbour).flat[element])
        return (term, *[order(group, first, element) for group in later]) if later else term

    found: dict[Order, np.ndarray] = {}
    left = np.ones(trial(ones, ones).shape, dtype=bool)
    while left.any():
        element = int(left.argmax())
        key = order(range(count), None, element)
        is_alike = left & np.all([x == x.flat[element] for x in results], axis=0)
        found[key], left = np.array(is_alike | found.get(key, False)), left & ~is_alike
    return found
