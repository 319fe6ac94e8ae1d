"""Differentiable loops, which stay loops in a recording.

In torch, a long scan makes all its passes at once. Native code suggests the carries, torch makes
every pass from its suggested carry under ``vmap``, and each must give the next. By induction those
are the loop's own carries, up to rounding, so the result can serve to check the compiler.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..code import LONG_LOOP, Code
from ..native import Native, Stream
from ..pytrees import flatten, map_leaves
from ..trace.recorder import Recorder, active_recorder, record
from ..trace.ties import unwrapped
from .adjoint import Leaves, Step, record_scan, record_while, vector_jacobian, zero_filled
from .loops import scan_rows

_LARGEST_JACOBIANS = 2**25  # elements, over a block of passes


def differentiable_scan(
    step: Step, carry: Leaves, inputs: Leaves, length: int, is_exact: bool = True
) -> tuple[Leaves, Leaves]:
    """Apply ``step`` to each of ``length`` rows of ``inputs``, and stack its outputs.

    ``step`` is pure, and keeps the shapes and dtypes of the carry. It may close over any tensor.
    It ``is_exact`` unless its carry magnifies rounding, as a solver's step size does.
    """
    if not torch._C._are_functorch_transforms_active():
        if recorder := active_recorder():
            return record_scan(recorder, step, carry, inputs, length)
        if length >= LONG_LOOP and is_exact:
            # If the fault is the step's own, and not vmap's or the compiler's, it comes again.
            with suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of operators that vmap has to loop over
                if found := _all_at_once(step, carry, inputs, length):
                    return found
    rows, columns = [], [leaf.unbind() for leaf in inputs]
    for index in range(length):
        copies = tuple(leaf.clone() for leaf in carry)
        carry, outputs = step(copies, tuple(column[index] for column in columns))
        rows.append(outputs)
    return carry, tuple(map(torch.stack, zip(*rows, strict=True)))


def differentiable_while(
    attempt: Callable[[Leaves, Any], tuple[Leaves, Any, Leaves]],
    step: Callable[[Leaves, Leaves], Leaves],
    start: tuple[Leaves, Any],
    until: Callable[[Any], Tensor],
    limit: int,
) -> tuple[Leaves, Any]:
    """Repeat ``attempt(carry, control)`` until ``until(control)``, from 1 to ``limit`` times.

    An attempt gives the next carry and control, and the inputs with which ``step(carry, inputs)``
    gives that carry too. The gradient is that of those steps, with their inputs held fixed.
    """
    if recorder := active_recorder():
        return record_while(recorder, attempt, step, start, until, limit)
    state = attempt(*start)[:2]
    for _ in range(limit - 1):
        flags = unwrapped(is_over := until(state[1]))
        if flags.all():
            break
        updated = attempt(*state)[:2]
        # Under vmap, the members that have finished wait for the others.
        state = (
            map_leaves(partial[Any](torch.where, is_over), state, updated)
            if flags.any()
            else updated
        )
    return state


def is_eager() -> bool:
    """Whether Python may branch on a tensor, which it may not in a recording or under ``vmap``."""
    return not (active_recorder() or torch._C._are_functorch_transforms_active())


def _all_at_once(
    step: Step, carry: Leaves, inputs: Leaves, length: int
) -> tuple[Leaves, Leaves] | None:
    """The scan in blocks of passes, or None if that does not pay or the suggestion is wrong."""
    block = _LARGEST_JACOBIANS // max(sum(leaf.numel() for leaf in carry), 1) ** 2
    if block < LONG_LOOP:
        return None
    suggested, blocks = _suggested_carries(step, carry, inputs, length), []
    for passes in torch.arange(length).split(block):
        span = slice(int(passes[0]), int(passes[-1]) + 1)
        after, rows = [leaf[span] for leaf in suggested], tuple(leaf[span] for leaf in inputs)
        updated, outputs = _passes(step, carry, after, rows, passes)
        if not all(map(_agree, updated, after)):
            return None
        carry = tuple(leaf[-1] for leaf in updated)
        blocks.append(outputs)
    return carry, tuple(map(torch.cat, zip(*blocks, strict=True)))


def _passes(
    step: Step, initial: Leaves, after: Sequence[Tensor], inputs: Leaves, indices: Tensor
) -> tuple[Leaves, Leaves]:
    """Make each pass from the carry that is suggested ``after`` the one before it."""

    def carries_before() -> list[Tensor]:
        return [torch.cat([x[None], rest[:-1]]) for x, rest in zip(initial, after, strict=True)]

    def made(before: list[Tensor]) -> tuple[Leaves, Leaves]:
        copies = tuple(leaf.clone() for leaf in before)
        return torch.vmap(lambda _, *args: step(*args))(indices, copies, inputs)

    floats, after = [n for n, x in enumerate(initial) if x.is_floating_point()], list(after)
    if floats and torch.is_grad_enabled():
        before = carries_before()
        leaves = [before[n].requires_grad_() for n in floats]
        updated = made(before)[0]
        zeros = _Recurrence.apply(_side_by_side([updated[n] for n in floats]), leaves)
        for n, part in zip(
            floats, zeros.split([initial[n].numel() for n in floats], 1), strict=True
        ):
            after[n] = after[n] + part.view(after[n].shape).to(after[n].dtype)
    return made(carries_before())


@torch.no_grad()
def _suggested_carries(step: Step, initial: Leaves, inputs: Leaves, length: int) -> Leaves:
    """The carry after each pass, by native code that has had none of the usual checks."""

    def stacking(carry: Leaves, row: Leaves) -> tuple[Leaves, Leaves]:
        updated = step(carry, row[1:])[0]
        return updated, updated

    def carries(*leaves: Tensor) -> Leaves:
        rows = torch.zeros(()).expand(length), *leaves[len(initial) :]
        return scan_rows(stacking, leaves[: len(initial)], rows)[1]

    if not initial:
        return ()
    tape = record(carries, [*initial, *inputs], Recorder())
    return Native(Code(tape), flatten(initial)[1], ())(*initial, *inputs, stream=Stream(0))


class _Recurrence(torch.autograd.Function):
    """Zeros, whose gradient is that of the passes' ``ends``, on which all later passes depend."""

    @staticmethod
    def forward(ctx: Any, ends: Tensor, starts: list[Tensor]) -> Tensor:
        ctx.ends, ctx.starts = ends, starts
        return torch.zeros_like(ends)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        units = torch.eye(weights.shape[1], dtype=weights.dtype)
        slopes = [vector_jacobian([ctx.ends], ctx.starts, [unit]) for unit in units]
        columns = [_side_by_side(zero_filled(each, ctx.starts)) for each in slopes]
        links = torch.stack(columns, 2).roll(-1, 0)  # the next pass's Jacobian, transposed
        return _solve_backwards(links, weights[..., None])[..., 0], None


def _side_by_side(stacks: Sequence[Tensor]) -> Tensor:
    return torch.cat([stack.reshape(len(stack), -1).double() for stack in stacks], 1)


def _solve_backwards(links: Tensor, terms: Tensor) -> Tensor:
    """Solve x[t] = terms[t] + links[t] @ x[t + 1], with zero after the end, by cyclic reduction."""
    if len(terms) == 1:
        return terms
    half, x = len(terms) // 2, terms.clone()
    even, odd = links[: 2 * half : 2], links[1::2]
    x[: 2 * half : 2] += even @ terms[1::2]
    x[::2] = _solve_backwards(torch.cat([even @ odd, links[2 * half :]]), x[::2])
    x[1:-1:2] += links[1:-1:2] @ x[2::2]
    return x


@torch.no_grad()
def _agree(found: Tensor, suggested: Tensor) -> bool:
    if not found.is_floating_point():
        return torch.equal(found, suggested)
    size = suggested.nan_to_num(0, 0, 0).abs()
    size = size + torch.cat([size[:1], size[:-1]]) + size.nanmedian(0).values
    is_close = (found - suggested).abs() <= torch.finfo(found.dtype).eps ** 0.5 * size
    return bool((is_close | ~(found.isfinite() | suggested.isfinite())).all())
