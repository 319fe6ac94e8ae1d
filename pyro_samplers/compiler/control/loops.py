"""Loops that stay loops when compiled, are masked in a batch, and are plain Python otherwise.

A carry is a nest of tuples of tensors whose shapes do not change. Bodies are pure. Where a
gradient passes through a loop, it is unrolled if its count is fixed, and refused otherwise.
``scans`` has loops that keep their gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..pytrees import flatten, map_leaves, rebuild
from ..trace.recorder import Recorder, active_recorder, unrecorded
from ..trace.tape import Loop
from .masks import in_batch, masked_loop

Carry = TypeVar("Carry")
Row = TypeVar("Row")

_NO_GRADIENT = "it needs the gradient of a loop or branch whose passes vary"


def repeat(
    count: Tensor | int,
    body: Callable[[Carry], Carry],
    carry: Carry,
    until: Callable[[Carry], Tensor] | None = None,
) -> Carry:
    """Apply ``body`` ``count`` times, or up to the first pass after which ``until`` holds.

    Unlike a Python loop, it compiles when ``count`` is a tensor. ``carry`` is a tensor or nested
    tuples of them, and ``body`` is a pure function that keeps their shapes.
    """
    recorder = active_recorder()
    if recorder is not None:
        result = record_loop(recorder, count, lambda carry: (body(carry), ()), carry, until, 0)[0]
        with unrecorded():
            if until or recorder.varies(count) or not _may_be_differentiated(flatten(result)[0]):
                return result
        recorder.entries.pop()  # autograd sees every pass of a loop that is unrolled
    elif in_batch():
        return masked_loop(count, lambda carry: (body(carry), ()), carry, until)[0]
    for _ in range(int(count)):
        carry = body(carry)
        if until is not None and until(carry):
            break
    return carry


def when(condition: Tensor, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Apply ``body`` to ``carry`` if the scalar ``condition`` holds, or else return ``carry``."""
    return repeat(condition, body, carry)


def known(condition: Tensor) -> bool | None:
    """A condition's value, or None in a recording, in a batch or on a device.

    It allows a shortcut that saves torch's cost for each operator.
    """
    return None if active_recorder() or in_batch() or not condition.is_cpu else bool(condition)


def scan(
    count: Tensor, capacity: int, body: Callable[[Carry], tuple[Carry, Row]], carry: Carry
) -> tuple[Carry, Row]:
    """Repeat 1 to ``capacity`` times and stack the rows. Those past ``count`` mean nothing."""
    recorder = active_recorder()
    if recorder is not None:
        return record_loop(recorder, count.clamp(max=capacity), body, carry, None, capacity)
    rows: list[Row] = []
    if in_batch():
        carry, rows = masked_loop(count, body, carry, None)
    else:
        for _ in range(int(count)):
            carry, row = body(carry)
            rows.append(row)
    return carry, map_leaves(lambda *leaves: torch.stack(leaves), *rows)


def scan_rows(
    body: Callable[[Carry, Any], tuple[Carry, Row]],
    carry: Carry,
    inputs: Any,
    count: Tensor | None = None,
) -> tuple[Carry, Row]:
    """Call ``body(carry, input) -> (carry, row)`` on each row of ``inputs``, and stack the rows.

    ``inputs`` is a tensor or a nest of them. Given ``count``, only so many rows are used.
    """
    first = flatten(inputs)[0][0]

    def step(both: tuple[Carry, Tensor]) -> tuple[tuple[Carry, Tensor], Row]:
        carry, row = body(both[0], map_leaves(lambda rows: rows[both[1]][0], inputs))
        return (carry, both[1] + 1), row

    if count is None:
        count = torch.scalar_tensor(len(first), dtype=torch.float64, device="cpu")
    index = torch.zeros(1, dtype=torch.long, device=first.device)
    (carry, _), rows = scan(count, len(first), step, (carry, index))
    return carry, rows


def _may_be_differentiated(leaves: list[Tensor]) -> bool:
    is_forward = torch.autograd.forward_ad._current_level >= 0
    return is_forward or (torch.is_grad_enabled() and any(x.requires_grad for x in leaves))


class _Opaque(torch.autograd.Function):
    """The identity with no gradient, for a result of a loop that autograd saw one pass of."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, recorder: Recorder, *sources: Tensor) -> Tensor:
        ctx.recorder = recorder
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        ctx.recorder.give_up(_NO_GRADIENT)

    jvp = backward


def record_loop(
    recorder: Recorder,
    count: Tensor | int,
    body: Callable[[Any], tuple[Any, Any]],
    carry: Any,
    until: Callable[[Any], Tensor] | None,
    capacity: int,
) -> tuple[Any, Any]:
    """Run the body once, on stand-ins for the carry."""
    if torch._C._are_functorch_transforms_active():
        recorder.give_up("it has a loop or branch inside a transform of torch.func")
    initial, treedef = flatten(carry)
    with unrecorded():
        passes, before = recorder.describe([torch.as_tensor(count), initial])
        carried = list(map(recorder.copy, initial))
        stand_ins = tuple(map(recorder.track, carried))
    with recorder.nested() as entries:
        carry, row = body(rebuild(treedef, carried))
        finished = until(carry) if until else None
    updated, (row_leaves, row_skeleton) = flatten(carry)[0], flatten(row)
    with unrecorded():
        if [leaf.shape for leaf in updated] != [leaf.shape for leaf in initial]:
            raise ValueError("The body of a loop must keep the shapes of its carry.")
        final = list(map(recorder.copy, updated))
        rows = [recorder.copy(leaf.expand(capacity, *leaf.shape)) for leaf in row_leaves]
        after, done, new_row = recorder.describe([updated, finished, row_leaves])
        outputs = tuple(map(recorder.track, final)), tuple(map(recorder.track, rows))
    loop = Loop(passes, before, stand_ins, tuple(entries), after, done, new_row, *outputs)
    recorder.entries.append(loop)
    if _may_be_differentiated(sources := [*initial, *updated, *row_leaves]):
        final, rows = ([_Opaque.apply(x, recorder, *sources) for x in xs] for xs in (final, rows))
    # A leaf that the body hands on untouched stays the same tensor for an enclosing loop too.
    leaves = zip(initial, carried, updated, final, strict=True)
    final = [first if old is new else last for first, old, new, last in leaves]
    return rebuild(treedef, final), rebuild(row_skeleton, rows)
