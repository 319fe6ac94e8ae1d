"""One function for many chains at once, by ``torch.vmap``."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .control.masks import batch
from .pytrees import flatten, rebuild


def call_stacked(function: Callable[..., Any], shared: Any, rows: Any) -> Any:
    """Call ``function(shared, row)`` for each row of a pytree, and stack the results."""
    leaves, treedef = flatten((shared, rows))
    last, first_stacked = leaves[-1], len(flatten(shared)[0])
    dims = [None if index < first_stacked else 0 for index in range(len(leaves))]
    found, shape = _mapped(function, treedef, leaves, dims, last.device)

    def untouched(index: int) -> Tensor:
        leaf = leaves[index]
        return leaf if index >= first_stacked else leaf.expand(len(last), *leaf.shape)

    return rebuild(shape, [untouched(x) if isinstance(x, int) else x for x in found])


def call_each(
    function: Callable[..., Any],
    calls: Sequence[tuple[Any, ...]],
    device: torch.device,
) -> list[Any]:
    """Compute ``[function(*args) for args in calls]`` as a batch of one ``signature``."""
    own = [flatten(args)[0] for args in calls]
    columns: list[Any] = list(zip(*own, strict=True))
    leaves = [_stack(column, device) for column in columns]
    found, shape = _mapped(function, flatten(calls[0])[1], leaves, [0] * len(leaves), device)
    columns = [columns[x] if isinstance(x, int) else x.unbind() for x in found]
    return [rebuild(shape, row) for row in zip(*columns, strict=True)]


def signature(pytree: Any) -> Hashable:
    leaves, treedef = flatten(pytree)
    return treedef, *[leaf.shape for leaf in leaves]


def _stack(column: tuple[Tensor, ...], device: torch.device) -> Tensor:
    if all(x is column[0] for x in column):  # as a mass matrix is shared
        return column[0].expand(len(column), *column[0].shape)
    if all(x.is_cpu for x in column):
        return torch.stack(column)
    return torch.stack([x.to(device, non_blocking=True) for x in column])


def _mapped(
    function: Callable[..., Any],
    treedef: Any,
    leaves: list[Tensor],
    dims: Sequence[int | None],
    device: torch.device,
) -> tuple[list[Tensor | int], Any]:
    """The leaves and treedef of the result. An argument that it hands on is given by its index."""
    sources: list[int | None] = []
    shape = None

    def member(*given: Tensor) -> list[Tensor]:
        nonlocal shape
        batch.on_host = {id(x): leaf for x, leaf in zip(given, leaves, strict=True) if leaf.is_cpu}
        results, shape = flatten(function(*rebuild(treedef, given)))
        places = {id(x): index for index, x in enumerate(given)}
        sources.extend(places.get(id(result)) for result in results)
        return [x for x, source in zip(results, sources, strict=True) if source is None]

    mapped = torch.vmap(member, tuple(dims), randomness="different")
    try:
        batch.is_open, batch.device = True, device
        with torch.no_grad():
            changed = iter(mapped(*[leaf.to(device, non_blocking=True) for leaf in leaves]))
    finally:
        batch.is_open, batch.moving, batch.on_host = False, None, {}
    return [next(changed) if source is None else source for source in sources], shape
