"""A tape compiled to machine code, and the passage of tensors in and out of it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .codegen.assembly import ConstantPool
from .codegen.emit import emit
from .ir.translate import interface_layout, translate
from .runtime.machine import Effort, machine_code
from .runtime.stack import BYTES_PER_INSTRUCTION
from .trace.tape import CompilerFault, Data, Loop, NotCompilable, Operation, Tape, View

_ASSUMED_PASSES = 256
LONG_LOOP = 128  #: from so many passes on, torch makes those of a scan all at once


class Signature(NamedTuple):
    """All that a caller's code knows of a function: what it takes and what it gives."""

    input_shapes: tuple[tuple[int, ...], ...]
    outputs: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @staticmethod
    def of(inputs: Sequence[Any], outputs: Sequence[Any]) -> Signature:
        """That of tensors, or of their descriptions on a tape."""
        kinds = [np.dtype(str(x.dtype).removeprefix("torch.")) for x in outputs]
        shapes = [tuple(x.shape) for x in outputs]
        return Signature(
            tuple(tuple(x.shape) for x in inputs), tuple(zip(shapes, kinds, strict=True))
        )

    def check(self, leaves: list[Tensor]) -> None:
        if tuple([leaf.shape for leaf in leaves]) != self.input_shapes:
            raise ValueError(f"The function was compiled for the shapes {list(self.input_shapes)}.")


class Code:
    """The machine code of a tape, with its data. It holds nothing of the functions that it calls.

    Its pickle is valid only for the same ``machine.processor``.
    """

    def __init__(self, tape: Tape) -> None:
        try:
            assembly = emit(translate(tape))
            effort = Effort.LESS if assembly.has_callees else Effort.FULL  # which do most work
            effort = Effort.LEAST if tape.is_cold else effort
            self.machine = machine_code(*assembly.modules(), effort=effort)
        except NotCompilable:
            raise
        except Exception as error:
            raise CompilerFault(f"the compiler failed with {error!r}") from error
        self.pool, self.frame_size = ConstantPool(assembly.constants), assembly.frame_size
        self.draws = assembly.draws
        self.stack_bytes = BYTES_PER_INSTRUCTION * len(assembly.lines)
        self.operators, self.elements, self.has_long_scan = _cost_in_torch(tape.entries)
        self.work = _work(tape.entries)
        self._lay_out(Signature.of(tape.inputs, tape.outputs), _handed_on(tape))

    def _lay_out(self, signature: Signature, handed_on: Sequence[int | None]) -> None:
        self.signature, self._handed_on = signature, handed_on
        shapes = signature.input_shapes, [shape for shape, _ in signature.outputs]
        inputs, outputs, self.interface_size = interface_layout(*shapes)
        self.input_spans, self.output_spans = map(_spans, (inputs, outputs), shapes)
        self._outputs = [
            (span if shape else (span.start, ...), shape if len(shape) > 1 else None, dtype)
            for span, (shape, dtype) in zip(self.output_spans, self.signature.outputs, strict=True)
        ]

    def write_inputs(self, leaves: list[Tensor], memory: np.ndarray) -> None:
        for leaf, span in zip(leaves, self.input_spans, strict=True):
            if span.stop - span.start == 1:
                memory[span.start] = leaf.item()
            else:
                memory[span] = (leaf.detach() if leaf.requires_grad else leaf).numpy().ravel()

    def read_outputs(
        self, memory: np.ndarray, inputs: Sequence[Tensor] = (), copy: bool = True
    ) -> list[Tensor]:
        """Any of the ``inputs`` that the function hands on stays the same tensor, as in torch."""
        return [
            inputs[source]
            if inputs and source is not None
            else torch.from_numpy(
                (memory[at].reshape(shape) if shape else memory[at]).astype(kind, copy=copy)
            )
            for (at, shape, kind), source in zip(self._outputs, self._handed_on, strict=True)
        ]


def _handed_on(tape: Tape) -> list[int | None]:
    """For each output, the number of the input that it is, if nothing writes to that."""
    written = {view.storage for view in _results(tape.entries)}
    numbers = {view: n for n, view in enumerate(tape.inputs) if view.storage not in written}
    return [numbers.get(output) if isinstance(output, View) else None for output in tape.outputs]


def _results(entries: Sequence[Any]) -> Iterator[View]:
    for entry in entries:
        if isinstance(entry, Loop):
            yield from _results(entry.body)
        elif isinstance(entry, Operation):
            yield from filter(None, entry.outputs)


def _spans(offsets: list[int], shapes: Sequence[tuple[int, ...]]) -> list[slice]:
    sizes = map(math.prod, shapes)
    return [slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]


def _elements(entries: Sequence[Any]) -> int:
    operations = [entry for entry in entries if isinstance(entry, Operation)]
    tensors = [x for entry in operations for x in (*entry.args, *entry.outputs)]
    return 1 + sum(math.prod(x.shape) for x in tensors if isinstance(x, View | Data))


def _cost_in_torch(entries: Sequence[Any]) -> tuple[int, int, bool]:
    """The operators and the elements of a call, and whether it has a long scan."""
    operators, elements, has_long_scan = len(entries), _elements(entries), False
    for loop in entries:
        if isinstance(loop, Loop) and isinstance(loop.passes, Data) and loop.finished is None:
            passes, results = int(loop.passes.values()), list(_results(loop.body))
            elements += passes * sum(math.prod(view.shape) for view in results)
            is_long = passes >= LONG_LOOP and not any(isinstance(x, Loop) for x in loop.body)
            operators += len(results) * min(passes, LONG_LOOP if is_long else passes)
            has_long_scan |= is_long
    return operators, elements, has_long_scan


def _work(entries: Sequence[Any]) -> int:
    """The elements with those of loops, whose passes are not known until they run."""
    loops = [entry for entry in entries if isinstance(entry, Loop)]
    return _elements(entries) + _ASSUMED_PASSES * sum(_work(loop.body) for loop in loops)
