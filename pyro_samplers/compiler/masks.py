"""What a loop means in a batch, whose members may need different numbers of passes."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from .forecast import Forecast, Place
from .pytrees import map_leaves
from .ties import unwrapped


class _Batch(threading.local):
    is_open = False
    #: Which members the enclosing loops still move. None if all.
    moving: Tensor | None = None
    #: By the id of an argument, its values on the host, so that counting needs no transfer.
    on_host: dict[int, Tensor]
    device: torch.device
    forecast: Forecast | None
    place: Place  #: of the next loop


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
    place, rows = batch.place, list[Any]()
    known = batch.on_host.get(id(count), count)
    is_counted = not torch.is_tensor(known) or known.is_cpu or known.dtype == torch.bool
    forecast = None if is_counted and until is None else batch.forecast
    guess = forecast.guess(place) if forecast else None
    least, most = _passes(known) if guess is None else (0, guess)
    lookout = _Lookout()

    def going_on(done: int) -> Tensor | None:
        found = moving if done < least else _both(moving, count >= done + 1)
        return _both(found, ~until(carry)) if until and done else found

    with forecast.watching(place, rows) if forecast and guess is None else nullcontext():
        for done in range(most):
            moving = going_on(done)
            if until and done and guess is None and lookout.sees_none(moving, done):
                break
            # The passes of a fixed count may differ in kind, so each has its own guesses.
            is_fixed = until is None and not torch.is_tensor(count)
            batch.moving, batch.place = moving, (*place, done * is_fixed, 0)
            updated, row = body(carry)
            carry = updated if moving is outer else _where(moving, updated, carry)
            rows.append(row)
    if forecast and guess is not None:
        forecast.note(unwrapped(cast(Tensor, going_on(guess))))
    batch.moving, batch.place = outer, (*place[:-1], place[-1] + 1)
    return carry if rows else map_leaves(_near, carry), rows


class _Lookout:
    """A test of whether any member still moves, made at each pass, but seldom on a device."""

    due = 1

    def sees_none(self, moving: Any, done: int) -> bool:
        if done < self.due:
            return False
        flags = unwrapped(moving)
        left = int(flags.sum())
        if left and not flags.is_cpu:
            # At the rate at which members have finished, one is left after so many more passes.
            rate = math.log((flags.numel() + 1) / left) / done
            self.due = done + min(int(math.log(left) / rate), 3 * done)
        return not left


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
