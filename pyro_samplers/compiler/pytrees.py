"""Tensors in nested tuples. Anything else in a pytree is static, and part of its treedef."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor

PyTree = TypeVar("PyTree")


def flatten(pytree: Any) -> tuple[list[Tensor], Any]:
    """The tensors, and a hashable treedef from which ``rebuild`` makes the pytree again."""
    leaves: list[Tensor] = []
    return leaves, _treedef(pytree, leaves)


def rebuild(treedef: Any, leaves: Iterable[Tensor]) -> Any:
    return _fill(treedef, iter(leaves))


def map_leaves(function: Callable[..., Tensor], pytree: PyTree, *others: PyTree) -> PyTree:
    leaves, treedef = flatten(pytree)
    return rebuild(treedef, map(function, leaves, *[flatten(other)[0] for other in others]))


def map_statics(function: Callable[[Any], Any], treedef: Any) -> Any:
    """The treedef with ``function`` applied to each of its parts that is not a tuple."""
    if isinstance(treedef, tuple):
        return tuple([map_statics(function, item) for item in treedef])
    return function(treedef)


def _treedef(pytree: Any, leaves: list[Tensor]) -> Any:
    if isinstance(pytree, Tensor):
        leaves.append(pytree)
        return Tensor
    if isinstance(pytree, tuple):
        treedef: list[Any] = [type(pytree)]
        for item in pytree:
            if type(item) is Tensor:  # most are, and this runs for every native call
                leaves.append(item)
                treedef.append(Tensor)
            else:
                treedef.append(_treedef(item, leaves))
        return tuple(treedef)
    return pytree


def _fill(treedef: Any, leaves: Iterator[Tensor]) -> Any:
    if treedef is Tensor:
        return next(leaves)
    if isinstance(treedef, tuple):
        items = []
        for item in treedef[1:]:  # a comprehension would cost a frame of its own
            items.append(next(leaves) if item is Tensor else _fill(item, leaves))
        return tuple.__new__(treedef[0], items)
    return treedef
