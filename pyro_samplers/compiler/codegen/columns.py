"""The data that one loop reads, laid out so that they come from memory as few streams."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ..ir.memory import LANES
from ..ir.nodes import Node
from .access import Access
from .assembly import VECTOR, Assembly

_DTYPES = {"double": "f8", "float": "f4", "i32": "i4"}
_CACHED_BYTES = 2**18  # beyond this, reading costs more than converting or prefetching does
_LINE_BYTES, _PREFETCH_BYTES = 64, 4096


class Columns:
    """The data columns of one loop.

    ``values`` take part in arithmetic, and ``indices`` are positions in a buffer.
    """

    def __init__(self, code: Assembly, values: list[Node], indices: Iterable[Node]) -> None:
        self.code = code
        self.large = 8 * sum(node.domain[0] for node in values) > _CACHED_BYTES
        streams = defaultdict(list, {"i32": list(indices)})
        for node in values:
            streams["float" if self.large and _fits_float(node) else "double"].append(node)
        self.streams = {
            kind: (_interleaved(code, nodes, _DTYPES[kind]), nodes)
            for kind, nodes in streams.items()
            if nodes
        }
        self.places: dict[tuple[Node, bool], tuple[str, str, int]] = {}

    def enter(self, access: Access) -> None:
        """Find this pass's block of each stream."""
        for kind, (base, nodes) in self.streams.items():
            block = access.at(base, (len(nodes),), kind)
            for rank, node in enumerate(nodes):
                self.places[node, kind == "i32"] = kind, block, rank * LANES
            size = len(nodes) * LANES * np.dtype(_DTYPES[kind]).itemsize
            for line in range(0, size, _LINE_BYTES) if self.large else ():
                ahead = ("ptr", self.code.offset(block, size + _PREFETCH_BYTES + line, "i8"))
                self.code.intrinsic("prefetch.p0", "void", ahead, *[("i32", n) for n in "031"])

    def values(self, node: Node) -> str:
        """Load this pass's vector of a column.

        The load is volatile, so that a second use reads it again instead of spilling it to the
        stack.
        """
        kind, block, start = self.places[node, False]
        vector, address = f"<{LANES} x {kind}>", self.code.offset(block, start, kind)
        value = self.code.let(f"load volatile {vector}, ptr {address}, align 4")
        return value if vector == VECTOR else self.code.let(f"fpext {vector} {value} to {VECTOR}")

    def indices(self, node: Node, lanes: range) -> list[str]:
        (kind, block, start), code = self.places[node, True], self.code
        narrow = [code.let(f"load i32, ptr {code.offset(block, start + i, kind)}") for i in lanes]
        return [code.let(f"zext i32 {index} to i64") for index in narrow]


def _fits_float(node: Node) -> bool:
    values = node.detail.stored
    with np.errstate(over="ignore"):
        return all((part.astype(np.float32) == part).all() for part in (values[:64], values))


def _interleaved(code: Assembly, nodes: list[Node], dtype: str) -> str:
    """Embed the columns as one stream, with a vector of each for each pass.

    The first value pads the last.
    """
    whole, rest = divmod(nodes[0].domain[0], LANES)
    pointer, stream = code.embed_zeros((whole + (rest > 0), len(nodes), LANES), np.dtype(dtype))
    for rank, node in enumerate(nodes):
        values = node.detail.stored
        stream[-1, rank] = values[0]
        stream[:whole, rank] = values[: whole * LANES].reshape(whole, LANES)
        stream[-1, rank, :rest] = values[whole * LANES :]
    return pointer
