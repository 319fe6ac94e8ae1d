"""What a loop means in a batch, whose members may need different numbers of passes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..pytrees import map_leaves
from ..trace.ties import unwrapped


class _Batch(threading.local):
    is_open = False
    #: Which members the enclosing loops still move. None if all.
    moving: Tensor | None = None
    #: By the id of an argument, its values on the host, so that counting needs no transfer.
    on_host: dict[int, Tensor]
    device: torch.device


batch = _Batch()


def in_batch() -> bool:
    return batch.is_open


def masked_loop(
    count: Tensor | int,
    body: Callable[[Any], tuple[Any, Any]],
    carry: Any,
    until: Callable[[Any], Tensor] | None,
) -> tuple[Any, list[Any]]:
    """Run a loop for a batch.

    All members make each pass, and those that have finished keep their carry.
    """
    outer = moving = batch.moving
    least, most = _passes(batch.on_host.get(id(count), count))
    rows = []
    for done in range(most):
        if done >= least:
            moving = _both(moving, count >= done + 1)
        if until and done:
            moving = _both(moving, ~until(carry))
            if not unwrapped(moving).any():
                break
        batch.moving = moving
        updated, row = body(carry)
        carry = updated if moving is outer else _where(moving, updated, carry)
        rows.append(row)
    batch.moving = outer
    return carry if rows else map_leaves(_near, carry), rows


def _passes(count: Tensor | int) -> tuple[int, int]:
    """The least and the most passes that a member makes."""
    if not torch.is_tensor(count):
        return count, count
    if count.dtype == torch.bool and not count.is_cpu:
        return 0, 1
    if unwrapped(count) is not count and batch.moving is not None:
        count = count * batch.moving
    least, most = torch.stack(unwrapped(count).nan_to_num(0).long().aminmax()).tolist()
    return least, most


def _both(first: Tensor | None, second: Any) -> Tensor:
    return _near(second) if first is None else first & second


def _near(value: Any) -> Tensor:
    """A value as a tensor on the batch's device.

    ``torch.where`` would copy a scalar to the device too, but wait for it.
    """
    if not torch.is_tensor(value):
        return torch.full((), value, device=batch.device)
    return value.to(batch.device, non_blocking=True)


def _where(condition: Any, new: Any, old: Any) -> Any:
    return map_leaves(
        lambda a, b: a if a is b else torch.where(condition, _near(a), _near(b)), new, old
    )
