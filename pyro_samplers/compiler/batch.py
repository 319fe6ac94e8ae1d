"""One function for many chains at once, by ``torch.vmap``, and what a loop means there."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_batchedtensor

from .nests import flatten, map_leaves, rebuild


class _Batch(threading.local):
    is_open = False
    #: Which members the enclosing loops still move. None if all.
    moving: Tensor | None = None
    #: By the id of an argument, its values on the host, so that counting needs no transfer.
    on_host: dict[int, Tensor]


_batch = _Batch()


def in_batch() -> bool:
    return _batch.is_open


def call_stacked(function: Callable[..., Any], shared: Any, rows: Any) -> Any:
    """``function(shared, row)`` for each row of a nest. The results are stacked."""
    leaves, skeleton = flatten((shared, rows))
    last, first_stacked = leaves[-1], len(flatten(shared)[0])
    dims = [None if index < first_stacked else 0 for index in range(len(leaves))]
    found, shape = _mapped(function, skeleton, leaves, dims, last.device)

    def untouched(index: int) -> Tensor:
        leaf = leaves[index]
        return leaf if index >= first_stacked else leaf.expand(len(last), *leaf.shape)

    return rebuild(shape, [untouched(x) if isinstance(x, int) else x for x in found])


def call_each(
    function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], device: torch.device
) -> list[Any]:
    """``[function(*args) for args in calls]``, where all have one ``signature``."""
    own = [flatten(args)[0] for args in calls]
    leaves = [_stack(column, device) for column in zip(*own, strict=True)]
    found, shape = _mapped(function, flatten(calls[0])[1], leaves, [0] * len(leaves), device)
    columns = [[given[x] for given in own] if isinstance(x, int) else x.unbind() for x in found]
    return [rebuild(shape, row) for row in zip(*columns, strict=True)]


def signature(nest: Any) -> Hashable:
    leaves, skeleton = flatten(nest)
    return skeleton, *[leaf.shape for leaf in leaves]


def _stack(column: tuple[Tensor, ...], device: torch.device) -> Tensor:
    return torch.stack(column if all(x.is_cpu for x in column) else [x.to(device) for x in column])


def _mapped(
    function: Callable[..., Any],
    skeleton: Any,
    leaves: list[Tensor],
    dims: Sequence[int | None],
    device: torch.device,
) -> tuple[list[Tensor | int], Any]:
    """The leaves and skeleton of the result. An argument that it hands on is given by its index."""
    sources: list[int | None] = []
    shape = None

    def member(*given: Tensor) -> list[Tensor]:
        nonlocal shape
        _batch.on_host = {id(x): leaf for x, leaf in zip(given, leaves, strict=True) if leaf.is_cpu}
        results, shape = flatten(function(*rebuild(skeleton, given)))
        places = {id(x): index for index, x in enumerate(given)}
        sources.extend(places.get(id(result)) for result in results)
        return [x for x, source in zip(results, sources, strict=True) if source is None]

    mapped = torch.vmap(member, tuple(dims), randomness="different")
    try:
        _batch.is_open = True
        with torch.no_grad():
            changed = iter(mapped(*[leaf.to(device) for leaf in leaves]))
    finally:
        _batch.is_open, _batch.moving, _batch.on_host = False, None, {}
    return [next(changed) if source is None else source for source in sources], shape


def masked_loop(
    count: Tensor | int,
    body: Callable[[Any], tuple[Any, Any]],
    carry: Any,
    until: Callable[[Any], Tensor] | None,
) -> tuple[Any, list[Any]]:
    """All members make each pass, and those that have finished keep their carry.

    The host waits for the device only if the passes that are left depend on what it computes.
    """
    outer = moving = _batch.moving
    least, most = _passes(torch.as_tensor(_batch.on_host.get(id(count), count)))
    rows = []
    try:
        for done in range(1, most + 1):
            if done > least:
                moving = _both(moving, torch.as_tensor(count) >= done)
            if until is not None and done > 1:
                moving = _both(moving, ~until(carry))
                if not _values(moving).any():
                    break
            _batch.moving = moving
            updated, row = body(carry)
            carry = updated if moving is outer else _where(moving, updated, carry)
            rows.append(row)
    finally:
        _batch.moving = outer
    return carry, rows


def _passes(count: Tensor) -> tuple[int, int]:
    """The least and the most that a member makes."""
    if count.dtype == torch.bool and not count.is_cpu:
        return 0, 1
    if is_batchedtensor(count) and _batch.moving is not None:
        count = count * _batch.moving
    least, most = _values(count).nan_to_num(0).long().aminmax()
    return int(least), int(most)


def _values(tensor: Tensor) -> Tensor:
    """Those of all members."""
    return get_unwrapped(tensor) if is_batchedtensor(tensor) else tensor


def _both(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first & second


def _where(condition: Any, new: Any, old: Any) -> Any:
    return map_leaves(lambda a, b: a if a is b else torch.where(condition, a, b), new, old)
