"""A long loop, cut into panels for spare threads. Each panel has totals of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..ir.memory import IDENTITIES, LANES, Window
from ..ir.nodes import Node
from ..ir.schedule import combiner
from ..runtime.threads import HAS_THREADS
from . import totals
from .access import Access
from .assembly import PANELS
from .instructions import Scalars, Vectors

_WORK_PER_THREAD = 2**21  # nodes times rows, which take a few times as long as starting a thread
_MOST_NODES = 2000  # so that any thread's stack holds them
_COST_OF_COPY = 32  # the work that a panel needs for each element of its own buffers


class OuterLoop:
    """The outermost loop of a nest, which is cut into panels if that is safe and pays.

    Args:
        nodes: All that the nest computes.
        size: How many times it computes each.
        cuts: The passes at which the panels would start, and where the last would end.
    """

    def __init__(
        self, scalars: Scalars, nodes: Sequence[Node], size: int, cuts: np.ndarray
    ) -> None:
        self.code, self.scalars, self.cuts = scalars.code, scalars, cuts
        self.threads = _threads_worth_starting(nodes, size * len(nodes), cuts)
        self._nodes = nodes

    @contextmanager
    def counting(self, stop: int | str, step: int, carried: dict[Node, list[str]]) -> Iterator[str]:
        """As ``Assembly.counting``, where each of the ``carried`` has only just started."""
        code, vectors = self.code, Vectors(self.scalars)
        if not self.threads:
            with code.counting(stop, step, carried) as counter:
                yield counter
            return
        results = {node: code.reserve(PANELS) for node in carried}
        sizes = _contended(self._nodes)
        # The last vector of a write may reach past the end of its buffer.
        padded = {node: size + -size % LANES + LANES for node, size in sizes.items()}
        copies = {node: code.reserve(PANELS * size) for node, size in padded.items()}

        code.start_step(self.threads)
        cut = code.offset(code.embed(step * self.cuts), "%panel")
        start, end = (code.let(f"load i64, ptr {code.offset(cut, i)}") for i in (0, 1))
        own = {node: self._cleared(node, copies[node], size) for node, size in padded.items()}
        length = code.let(f"sub i64 {end}, {start}")
        with code.redirected(own), code.counting(length, step, carried) as counter:
            yield code.let(f"add i64 {start}, {counter}")
        for node, place in results.items():
            total = totals.finish(vectors, combiner(node), carried[node])
            code.do(f"store double {total}, ptr {self._of_panel(place, 1)}")

        code.start_step()
        for node, size in padded.items():
            self._merge(node, copies[node], size)
        access = Access(vectors, [], LANES, masked=False)
        for node, place in results.items():
            lanes = access.load_vector(code.offset("%frame", place))
            carried[node] = totals.resume(vectors, combiner(node), lanes)

    def _of_panel(self, start: int, size: int) -> str:
        code = self.code
        return code.offset(code.offset("%frame", start), code.let(f"mul i64 %panel, {size}"))

    def _cleared(self, write: Node, start: int, size: int) -> str:
        """A pointer to the panel's own buffer for a write, with nothing yet taken in."""
        buffer, vectors = self._of_panel(start, size), Vectors(self.scalars)
        with self.code.counting(size, LANES, {}) as counter:
            access = Access(vectors, [counter], size, masked=False)
            identity = vectors.constant(IDENTITIES[combiner(write)])
            access.store_vector(access.at(buffer, (1,)), identity)
        return buffer

    def _merge(self, write: Node, start: int, size: int) -> None:
        """Combine the panels' buffers into the true one, always in the same order."""
        with self.code.counting(_buffer_size(write), LANES, {}) as counter:
            access = Access(Vectors(self.scalars), [counter], size, masked=False)
            target = access.at(self.code.address(write), (1,))
            for place in range(start, start + PANELS * size, size):
                value = access.load_vector(access.at(self.code.offset("%frame", place), (1,)))
                access.update_vector(target, value, combiner(write))


def even_cuts(passes: int) -> np.ndarray:
    return np.arange(PANELS + 1) * passes // PANELS


def _threads_worth_starting(nodes: Sequence[Node], work: int, cuts: np.ndarray) -> int:
    threads = min(work // _WORK_PER_THREAD, PANELS) - 1
    if threads < 1 or not HAS_THREADS or len(nodes) > _MOST_NODES or (np.diff(cuts) < 1).any():
        return 0
    if any(node.depth or _is_sequential(node) for node in nodes):
        return 0
    contended = _contended(nodes)
    pays = PANELS * _COST_OF_COPY * sum(contended.values()) <= work
    return threads if pays and all(map(combiner, contended)) else 0


def _contended(nodes: Sequence[Node]) -> dict[Node, int]:
    """The writes that several panels would make to one place, with the sizes of their buffers."""
    return {node: _buffer_size(node) for node in nodes if _is_contended(node)}


def _is_sequential(node: Node) -> bool:
    return node.op == "running" and len(node.domain) == 1


def _is_contended(node: Node) -> bool:
    if node.op != "store":
        return node.op == "scatter"
    _, domain, strides = node.detail.window
    # The last vector of a row writes the old values of the next row back.
    if len(domain) > 1 and strides[-1] == 1 and domain[-1] % LANES:
        return True
    low, high = Window(0, domain[1:], strides[1:]).bounds()
    return bool(node.detail.combine) and abs(strides[0]) <= high - low


def _buffer_size(version: Node) -> int:
    while version.args:
        version = version.args[0]
    return version.detail
