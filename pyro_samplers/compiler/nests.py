"""Tensors in nested tuples. Anything else in a nest is static, and part of its skeleton."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor

Nest = TypeVar("Nest")


def flatten(nest: Any) -> tuple[list[Tensor], Any]:
    """The tensors, and a hashable skeleton from which ``rebuild`` makes the nest again."""
    leaves: list[Tensor] = []
    return leaves, _skeleton(nest, leaves)


def rebuild(skeleton: Any, leaves: Iterable[Tensor]) -> Any:
    return _fill(skeleton, iter(leaves))


def map_leaves(function: Callable[..., Tensor], nest: Nest, *others: Nest) -> Nest:
    leaves, skeleton = flatten(nest)
    return rebuild(skeleton, map(function, leaves, *[flatten(other)[0] for other in others]))


def map_statics(function: Callable[[Any], Any], skeleton: Any) -> Any:
    """The skeleton with ``function`` applied to each of its parts that is not a tuple."""
    if isinstance(skeleton, tuple):
        return tuple([map_statics(function, item) for item in skeleton])
    return function(skeleton)


def _skeleton(nest: Any, leaves: list[Tensor]) -> Any:
    if isinstance(nest, Tensor):
        leaves.append(nest)
        return Tensor
    if isinstance(nest, tuple):
        skeleton: list[Any] = [type(nest)]
        for item in nest:
            if type(item) is Tensor:  # most are, and this runs for every native call
                leaves.append(item)
                skeleton.append(Tensor)
            else:
                skeleton.append(_skeleton(item, leaves))
        return tuple(skeleton)
    return nest


def _fill(skeleton: Any, leaves: Iterator[Tensor]) -> Any:
    if skeleton is Tensor:
        return next(leaves)
    if isinstance(skeleton, tuple):
        items = [next(leaves) if item is Tensor else _fill(item, leaves) for item in skeleton[1:]]
        return tuple.__new__(skeleton[0], items)
    return skeleton
