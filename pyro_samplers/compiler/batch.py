"""One function for many chains at once, by ``torch.vmap``, and what a loop means there."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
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


def over_batch(
    function: Callable[[list[Tensor]], list[Tensor]],
    leaves: Sequence[Tensor],
    stacked: Sequence[bool],
    device: torch.device,
) -> list[Tensor | int]:
    """Call on ``device`` for each row of the stacked leaves, with noise of its own.

    Results are stacked. One that is a leaf, untouched, is given as that leaf's index.
    """
    sources: list[int | None] = []

    def member(*given: Tensor) -> list[Tensor]:
        _batch.on_host = {id(x): leaf for x, leaf in zip(given, leaves, strict=True) if leaf.is_cpu}
        results, places = function(list(given)), {id(x): index for index, x in enumerate(given)}
        sources.extend(places.get(id(result)) for result in results)
        return [x for x, source in zip(results, sources, strict=True) if source is None]

    mapped = torch.vmap(member, tuple(0 if s else None for s in stacked), randomness="different")
    try:
        _batch.is_open = True
        with torch.no_grad():
            changed = iter(mapped(*[leaf.to(device) for leaf in leaves]))
    finally:
        _batch.is_open, _batch.moving, _batch.on_host = False, None, {}
    return [next(changed) if source is None else source for source in sources]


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
    counts = torch.as_tensor(_batch.on_host.get(id(count), count))
    is_known = counts.is_cpu and not is_batchedtensor(counts)
    if not is_known and outer is not None:
        counts = counts * outer
    least, most = _values(counts).nan_to_num(0).long().aminmax()
    least, most = int(least), int(most)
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


def _values(tensor: Tensor) -> Tensor:
    """Those of all members."""
    return get_unwrapped(tensor) if is_batchedtensor(tensor) else tensor


def _both(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first & second


def _where(condition: Any, new: Any, old: Any) -> Any:
    return map_leaves(lambda a, b: a if a is b else torch.where(condition, a, b), new, old)


def call_stacked(function: Callable[..., Any], shared: Any, rows: Any) -> Any:
    """``function(shared, row)`` for each row of a nest. The results are stacked."""
    leaves, skeleton = flatten((shared, rows))
    stacked = [index >= len(flatten(shared)[0]) for index in range(len(leaves))]
    found, shape = _call(function, skeleton, leaves, stacked, leaves[-1].device)

    def untouched(index: int) -> Tensor:
        leaf = leaves[index]
        return leaf if stacked[index] else leaf.expand(len(leaves[-1]), *leaf.shape)

    return rebuild(shape, [untouched(x) if isinstance(x, int) else x for x in found])


def _call(
    function: Callable[..., Any],
    skeleton: Any,
    leaves: list[Tensor],
    stacked: list[bool],
    device: torch.device,
) -> tuple[list[Tensor | int], Any]:
    shapes = []

    def flat(given: list[Tensor]) -> list[Tensor]:
        results, shape = flatten(function(*rebuild(skeleton, given)))
        shapes.append(shape)
        return results

    return over_batch(flat, leaves, stacked, device), shapes[0]
