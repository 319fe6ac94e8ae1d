"""Loops that stay loops in a recording, and have a gradient.

A loop saves its carry at each pass. Its gradient is a second loop, which goes through the saved
carries backwards and differentiates one pass at a time (the discrete adjoint method).

That loop is recorded at once and joins the tape when autograd asks for it. By then the variables
that the body closes over may have been given other values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..ir.memory import LANES
from ..trace.recorder import Recorder, unrecorded
from ..trace.strong_zeros import StrongZeros
from ..trace.tape import Entry
from ..trace.ties import ties_ignored
from .loops import record_loop, scan_rows

Leaves = tuple[Tensor, ...]
#: From a carry and one row of inputs, the next carry and one row of outputs.
Step = Callable[[Leaves, Leaves], tuple[Leaves, Leaves]]


def record_scan(
    recorder: Recorder, step: Step, carry: Leaves, inputs: Leaves, length: int
) -> tuple[Leaves, Leaves]:
    """Record a ``differentiable_scan``."""
    closure = _Closure()

    def saving(carry: Leaves, row: Leaves) -> tuple[Leaves, Any]:
        with closure:
            updated, outputs = step(tuple(leaf.clone() for leaf in carry), row[1:])
        return updated, (outputs, carry)

    with torch.no_grad():
        rows = torch.zeros(()).expand(length), *_detached(inputs)  # the first gives the length
        final, (outputs, saved) = scan_rows(saving, _detached(carry), rows)

    def read(index: Tensor) -> tuple[Leaves, Leaves]:
        return _rows_at(saved, index), _rows_at(rows[1:], index)

    passes = _Passes(step, closure, torch.tensor(length), read, StrongZeros)
    return _differentiable(recorder, passes, carry, inputs, final, outputs)


def record_while(
    recorder: Recorder,
    attempt: Callable[[Leaves, Any], tuple[Leaves, Any, Leaves]],
    step: Callable[[Leaves, Leaves], Leaves],
    start: tuple[Leaves, Any],
    until: Callable[[Any], Tensor],
    limit: int,
) -> tuple[Leaves, Any]:
    """Record a ``differentiable_while``."""
    closure, likes = _Closure(), list[Leaves]()

    def saving(state: tuple[Leaves, Any, Tensor]) -> tuple[Any, Tensor]:
        carry, control, count = state
        with closure:
            updated, control, inputs = attempt(carry, control)
        likes.extend([carry, inputs])
        # One padded row is read where the loop wrote it, so the passes not made cost nothing.
        row = torch.cat([leaf.double().reshape(-1) for leaf in (*carry, *inputs)])
        return (updated, control, count + 1), torch.cat([row, row.new_zeros(-len(row) % LANES)])

    with torch.no_grad():
        state = _detached(start[0]), start[1], torch.zeros((), dtype=torch.long)
        (final, control, count), saved = record_loop(
            recorder, limit, saving, state, lambda state: until(state[1]), limit
        )

    def read(index: Tensor) -> tuple[Leaves, Leaves]:
        offset, leaves = index * saved.shape[1], []
        for like in (*likes[0], *likes[1]):
            part = saved.view(-1).index_select(0, offset + torch.arange(like.numel()))
            leaves.append(part.view(like.shape).to(like.dtype))
            offset = offset + like.numel()
        return tuple(leaves[: len(final)]), tuple(leaves[len(final) :])

    passes = _Passes(lambda *args: (step(*args), ()), closure, count, read, nullcontext)
    return _differentiable(recorder, passes, start[0], (), final, ())[0], control


class _Closure(TorchFunctionMode):
    """A mode that finds the tensors with a gradient that a function closes over.

    The function gets a stand-in for each, which is a leaf of autograd's graph.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.stand_ins: dict[int, Tensor] = {}  #: by the ids of the tensors
        self.is_complete = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, self._stand_in, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not self.is_complete and id(tensor) not in self.stand_ins and tensor.requires_grad:
            self.tensors.append(tensor)
            self.stand_ins[id(tensor)] = tensor.detach()
        return self.stand_ins.get(id(tensor), tensor)


class _Passes(NamedTuple):
    """What a loop did, as far as its gradient needs to know."""

    step: Step
    closure: _Closure
    number: Tensor
    read: Callable[[Tensor], tuple[Leaves, Leaves]]  #: the carry and the inputs of a pass
    backward_mode: Callable[[], AbstractContextManager[Any]]


class _Reverse(NamedTuple):
    """A recorded reverse loop. It turns the ``seeds`` of the results into ``gradients``."""

    recorder: Recorder
    entries: list[Entry]
    seeds: Leaves
    gradients: Leaves


def _differentiable(
    recorder: Recorder,
    passes: _Passes,
    initial: Leaves,
    inputs: Leaves,
    final: Leaves,
    outputs: Leaves,
) -> tuple[Leaves, Leaves]:
    """A loop's results, joined to autograd's graph."""
    closure, results = passes.closure, [*final, *outputs]
    # An enclosing loop swaps in its own stand-ins only where a torch function is called.
    given = [x.view_as(x) for x in (*initial, *inputs, *closure.tensors)]
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in given)):
        return final, outputs
    closure.is_complete = True
    closed = [x.requires_grad_() for x in closure.stand_ins.values()]
    carried = [n for n, x in enumerate(initial) if x.is_floating_point()]
    wanted = [n for n in range(len(inputs)) if given[len(initial) + n].requires_grad]
    moved: list[int] = []  # the outputs that have a gradient
    with unrecorded():
        seeds = tuple(map(recorder.copy, results))
        for seed in seeds:
            recorder.track(seed)

    def reverse_pass(state: tuple[Tensor, Leaves, Leaves]) -> tuple[Any, Leaves]:
        index, adjoints, totals = state
        carry, row = passes.read(index)
        leaves = [
            x.requires_grad_() for x in [carry[n] for n in carried] + [row[n] for n in wanted]
        ]
        with torch.enable_grad():
            with closure:
                updated, found = passes.step(tuple(leaf.clone() for leaf in carry), row)
            moved.extend(n for n, x in enumerate(found) if x.requires_grad)
        ends = [updated[n] for n in carried] + [found[n] for n in moved]
        weights = *adjoints, *_rows_at([seeds[len(final) + n] for n in moved], index)
        with ties_ignored(), passes.backward_mode():
            slopes = vector_jacobian(ends, [*leaves, *closed], weights)
        # A total that stays the same tensor costs nothing, as for one of which only len() is read.
        pairs = zip(totals, slopes[len(leaves) :], strict=True)
        totals = tuple(total if slope is None else total + slope for total, slope in pairs)
        own = zero_filled(slopes[: len(leaves)], leaves)
        return (index - 1, own[: len(carried)], totals), own[len(carried) :]

    with recorder.nested() as entries, torch.no_grad():
        state = passes.number[None] - 1, tuple(seeds[n] for n in carried)
        (_, adjoints, totals), rows = record_loop(
            recorder,
            passes.number,
            reverse_pass,
            (*state, tuple(map(torch.zeros_like, closed))),
            None,
            len(inputs[0]) if inputs else 0,
        )
        gradients = *adjoints, *[each.flip(0) for each in rows], *totals
    sources = [given[n] for n in carried] + [given[len(initial) + n] for n in wanted]
    sources += given[len(initial) + len(inputs) :]
    live = carried + [len(final) + n for n in moved]
    reverse = _Reverse(recorder, entries, tuple(seeds[n] for n in live), gradients)
    joined = _Joined.apply(reverse, [results[n] for n in live], *sources)
    for n, result in zip(live, joined, strict=True):
        results[n] = result
    return tuple(results[: len(final)]), tuple(results[len(final) :])


class _Joined(torch.autograd.Function):
    """A loop's results as a function of its sources, with a reverse loop for the gradient."""

    @staticmethod
    def forward(ctx: Any, reverse: _Reverse, results: list[Tensor], *sources: Tensor) -> Leaves:
        ctx.reverse = reverse
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> Any:
        recorder, entries, seeds, gradients = ctx.reverse
        if torch.is_grad_enabled():
            recorder.give_up("it may need the second derivative of a loop")
        for seed, weight in zip(seeds, weights, strict=True):
            seed.copy_(weight)
        recorder.entries.extend(entries)
        return None, None, *[gradient.clone() for gradient in gradients]


def vector_jacobian(
    ends: Sequence[Tensor], leaves: Sequence[Tensor], weights: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """The gradient of a weighted sum of ``ends``, which is None for a leaf that none depends on."""
    with torch.enable_grad():  # given the weights, autograd would import SymPy, which is slow
        sums = [(x * w).sum() for x, w in zip(ends, weights, strict=True) if x.requires_grad]
    if not sums:
        return [None] * len(leaves)
    return torch.autograd.grad(sums, leaves, retain_graph=True, allow_unused=True)


def zero_filled(slopes: Sequence[Tensor | None], leaves: Sequence[Tensor]) -> Leaves:
    return tuple(
        torch.zeros_like(leaf) if slope is None else slope
        for leaf, slope in zip(leaves, slopes, strict=True)
    )


def _detached(leaves: Leaves) -> Leaves:
    return tuple(leaf.detach() for leaf in leaves)


def _rows_at(stacks: Sequence[Tensor], index: Tensor) -> Leaves:
    return tuple(stack.index_select(0, index)[0].detach() for stack in stacks)
