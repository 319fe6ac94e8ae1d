"""Loops over many particles on a back end, in chunks of bounded size."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..compiler import map_leaves, scan, scan_rows
from ..transitions import scalar
from .runner import Runner

_MOST_ROWS = 1024
_MOST_CELLS = 2**15

#: Pure, and defined at the top of a module, since its compiled code is found again by it.
Body = Callable[..., tuple[Any, Any]]


def make_rows(runner: Runner, body: Body, carry: Any, count: int) -> Iterator[Any]:
    """Call ``body(carry) -> (carry, row)`` ``count`` times. Yields the rows, stacked in chunks."""
    capacity = _capacity(runner)
    for start in range(0, count, capacity):
        size = min(capacity, count - start)
        carry, rows = runner.call(scan, scalar(size), capacity, body, carry)
        yield _head(rows, size)


def map_rows(
    runner: Runner, body: Body, carry: Any, inputs: Tensor, most: int = _MOST_ROWS
) -> tuple[Any, Any]:
    """Call ``body(carry, input) -> (carry, row)`` on each input, and stack the rows.

    Each native call has room for at ``most`` rows, and pays for that room even if it is empty.
    """
    capacity, chunks = min(most, _capacity(runner)), []
    for chunk in inputs.split(capacity):
        padded = torch.nn.functional.pad(chunk, (0, 0, 0, capacity - len(chunk)))
        carry, rows = runner.call(scan_rows, body, carry, padded, scalar(len(chunk)))
        chunks.append(_head(rows, len(chunk)))
    return carry, chunks[0] if len(chunks) == 1 else joined(chunks)


def joined(chunks: list[Any]) -> Any:
    return map_leaves(lambda *parts: torch.cat(parts), *chunks)


def _head(rows: Any, size: int) -> Any:
    return map_leaves(lambda leaf: leaf[:size], rows)


def _capacity(runner: Runner) -> int:
    return max(1, min(_MOST_ROWS, _MOST_CELLS // runner.compiled.target.unconstrained.size))
