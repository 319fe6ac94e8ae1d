"""The text of one LLVM function, with its frame of buffers and its constant data.

The function is ``void run(double *io, double *frame, Context *context, Link *link)``. Its inputs
and outputs lie in ``io``, and all else in ``frame``. A link holds a function's address and then a
pointer to the link of each function that it calls. These take turns in the memory after its frame.

LLVM parses text several times faster than llvmlite's object layer builds it.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .memory import LANES
from .nodes import Node

SCALAR, VECTOR = "double", f"<{LANES} x double>"
_MAX_BLOCK_LINES = 400  # LLVM orders a block and gives it registers in quadratic time or worse


class Context(ctypes.Structure):
    """What a running function shares with Python."""

    _fields_ = [
        ("generator", ctypes.c_void_p),
        ("stop", ctypes.c_int64),
        ("bad_index", ctypes.c_int64),
    ]


def literal(value: float) -> str:
    return "0x" + struct.pack(">d", value).hex()


def pointer(address: int) -> str:
    return f"inttoptr (i64 {address} to ptr)"


def aligned_zeros(size: int) -> tuple[np.ndarray, int]:
    """Doubles that start on a cache line, and their address. A vector may overrun their end."""
    spare = np.zeros(size + 2 * LANES)
    address = ctypes.addressof(ctypes.c_char.from_buffer(spare.data))
    skipped = -address // 8 % LANES
    return spare[skipped:], address + 8 * skipped


class Assembly:
    def __init__(self, interface: Node) -> None:
        self.lines: list[str] = []
        self.frame_size = 0
        self.draws = False  # whether it reads the context's generator
        self.data: list[np.ndarray] = []  # the code holds their addresses
        self._declarations: dict[str, str] = {}
        self._block_start = 0
        self._names = itertools.count()
        self._buffers: dict[Node, str | int] = {interface: "%io"}

    def text(self) -> str:
        head = (
            "define void @run(ptr noalias %io, ptr noalias %frame, ptr %context, ptr %link) "
            f"nounwind {{\n%rest = getelementptr double, ptr %frame, i64 {self.frame_size}"
        )
        return "\n".join([*self._declarations.values(), head, *self.lines, "ret void", "}"])

    def name(self) -> str:
        return f"%v{next(self._names)}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = self.name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def enter(self, label: str, branch: str | None = None) -> None:
        """End the block, by default with a jump to the one that starts here."""
        self.lines += [f"br {branch or 'label ' + label}", f"{label[1:]}:"]
        self._block_start = len(self.lines)

    def end_long_block(self) -> None:
        """Start a new block if this one is long, by an empty jump that LLVM cannot merge away."""
        if len(self.lines) - self._block_start > _MAX_BLOCK_LINES:
            label = self.name()
            jump = f'callbr void asm sideeffect "", ""() to label {label} []'
            self.lines += [jump, f"{label[1:]}:"]
            self._block_start = len(self.lines)

    def intrinsic(self, name: str, result: str, *args: tuple[str, str]) -> str:
        """Call an intrinsic with (type, value) arguments."""
        types = ", ".join(kind for kind, _ in args)
        self._declarations[name] = f"declare {result} @llvm.{name}({types})"
        flags = "reassoc " if name.startswith("vector.reduce.f") else ""
        call = f"call {flags}{result} @llvm.{name}({', '.join(map(' '.join, args))})"
        if result == "void":
            self.do(call)
            return ""
        return self.let(call)

    @contextmanager
    def counting(self, stop: int, step: int, carried: dict[Node, list[str]]) -> Iterator[str]:
        """A loop of at least one pass, whose body replaces the vectors in ``carried``."""
        before, head, latch, after, following = (self.name() for _ in range(5))
        self.enter(before)
        self.enter(head)
        counter = self.let(f"phi i64 [0, {before}], [{following}, {latch}]")
        first_line, keys = len(self.lines), list(carried)
        for key in keys:
            carried[key] = [self.let(f"phi {VECTOR} [{x}, {before}]") for x in carried[key]]
        yield counter
        for line, value in enumerate([x for key in keys for x in carried[key]], first_line):
            self.lines[line] += f", [{value}, {latch}]"
        self.enter(latch)
        self.do(f"{following} = add nuw nsw i64 {counter}, {step}")
        more = self.let(f"icmp ult i64 {following}, {stop}")
        self.enter(after, f"i1 {more}, label {head}, label {after}")

    def offset(self, base: str, by: int | str, kind: str = SCALAR) -> str:
        return base if by == 0 else self.let(f"getelementptr {kind}, ptr {base}, i64 {by}")

    def context_field(self, name: str) -> str:
        return self.offset("%context", getattr(Context, name).offset // 8)

    def call_linked(self, callee: int, io: str) -> None:
        """Call the function with this number, whichever the link names at run time."""
        link = self.let(f"load ptr, ptr {self.offset('%link', 1 + callee, 'ptr')}")
        address = self.let(f"load ptr, ptr {link}")
        self.do(f"call void {address}(ptr {io}, ptr %rest, ptr %context, ptr {link})")

    def reserve(self, size: int) -> int:
        start = self.frame_size
        self.frame_size += size + -size % LANES
        return start

    def embed(self, values: np.ndarray) -> str:
        copy, address = aligned_zeros(values.nbytes // 8)
        copy.view(values.dtype)[: values.size].reshape(values.shape)[...] = values
        self.data.append(copy)
        return pointer(address)

    def address(self, version: Node, offset: int = 0) -> str:
        """A pointer into the buffer that a node is a version of."""
        chain = [version]
        while chain[-1] not in self._buffers and chain[-1].args:
            chain.append(chain[-1].args[0])
        first = chain[-1]
        if first in self._buffers:
            place = self._buffers[first]
        elif first.op == "table":
            place = self.embed(np.frombuffer(first.detail))
        else:
            place = self.reserve(first.detail)
        self._buffers.update(dict.fromkeys(chain, place))
        if isinstance(place, str):
            return self.offset(place, offset)
        return self.offset("%frame", place + offset)
