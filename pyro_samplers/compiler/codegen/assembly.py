"""The text of one LLVM function, with its frame of buffers and its constant pool.

The function is ``void run(double *io, double *frame, Context *context, Link *link)``. Its inputs
and outputs lie in ``io``, and all else in ``frame``. A link holds the addresses of a function, of
its constant pool, and of the link of each function that it calls. These take turns in the memory
after its frame. The pool has the numbers and the arrays' addresses, so the text serves any data.

LLVM parses text several times faster than llvmlite's object layer builds it.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..ir.memory import LANES
from ..ir.nodes import Node
from ..runtime.context import Context
from ..runtime.stack import ATTRIBUTES
from ..runtime.threads import SHARE
from .partition import Part, partition

SCALAR, VECTOR = "double", f"<{LANES} x double>"
PARAMETERS = "ptr noalias %io, ptr noalias %frame, ptr %context, ptr %link"
PANELS = LANES  # of a long loop, whose totals then make one vector
_POINTERS = PARAMETERS.replace(" noalias", "")
_MAX_BLOCK_LINES = 400  # LLVM orders a block and gives it registers in quadratic time or worse


def literal(value: float) -> str:
    return "0x" + struct.pack(">d", value).hex()


def aligned_zeros(size: int) -> tuple[np.ndarray, int]:
    """Doubles that start on a cache line, and their address. A vector may overrun their end."""
    spare = np.zeros(size + 2 * LANES)
    address = ctypes.addressof(ctypes.c_char.from_buffer(spare.data))
    skipped = -address // 8 % LANES
    return spare[skipped:], address + 8 * skipped


def _aligned_copy(values: np.ndarray) -> np.ndarray:
    copy, _ = aligned_zeros(len(values))
    copy[: len(values)] = values
    return copy


class ConstantPool:
    """The numbers and arrays that a function reads, as a table of 8 bytes for each."""

    def __init__(self, constants: list[float | np.ndarray]) -> None:
        self._constants = constants
        arrays = {i: x for i, x in enumerate(constants) if isinstance(x, np.ndarray)}
        self._table = np.array([0.0 if i in arrays else x for i, x in enumerate(constants)] + [0.0])
        self._table.view(np.uintp)[list(arrays)] = [x.ctypes.data for x in arrays.values()]
        self.address: int = self._table.ctypes.data
        self.array_size = sum(map(len, arrays.values()))

    def __getstate__(self) -> tuple[list[float | np.ndarray]]:
        return (self._constants,)

    def __setstate__(self, state: tuple[list[float | np.ndarray]]) -> None:
        aligned = [_aligned_copy(x) if isinstance(x, np.ndarray) else x for x in state[0]]
        ConstantPool.__init__(self, aligned)


class Assembly:
    def __init__(self, interface: Node) -> None:
        self.lines: list[str] = []
        self.frame_size = 0
        self.draws = False  # whether it reads the context's generator
        self.has_callees = False
        self.constants: list[float | np.ndarray] = []
        self._tables: dict[Node, int] = {}  # their places among the constants
        self._declarations: dict[str, str] = {}
        self._block_start = 0
        self._steps: list[tuple[int, int]] = []  # their first lines and their threads
        self._names = itertools.count()
        self._buffers: dict[Node, str | int | Node] = {interface: "%io"}

    def modules(self) -> list[str]:
        """The finished text: a module with ``run``, and one for each part if it is long."""
        bounds = itertools.pairwise([*self._steps, (len(self.lines), 0)])
        steps = [Part(self.lines[start:end], threads) for (start, threads), (end, _) in bounds]
        parts = partition(steps, self.reserve)
        if len(parts) == 1:
            return [self._module("run", parts[0])]
        names = [f"part{number}" for number in range(len(parts))]
        calls = [
            f"call void {SHARE}(ptr @{name}, i64 {PANELS}, i64 {part.threads}, {_POINTERS})"
            if part.threads
            else f"call void @{name}({PARAMETERS})"
            for name, part in zip(names, parts, strict=True)
        ]
        declarations = "".join(f"declare void @{name}({PARAMETERS})\n" for name in names)
        return [declarations + self._module("run", Part(calls)), *map(self._module, names, parts)]

    def _module(self, name: str, part: Part) -> str:
        head = (
            f"define void @{name}({PARAMETERS}{', i64 %panel' * bool(part.threads)}) "
            f"{ATTRIBUTES} {{\n"
            f"%rest = getelementptr double, ptr %frame, i64 {self.frame_size}\n"
            "%pool.at = getelementptr ptr, ptr %link, i64 1\n"
            "%pool = load ptr, ptr %pool.at, !invariant.load !{}, !align !{i64 8}, "
            f"!dereferenceable !{{i64 {8 * len(self.constants) + 8}}}"
        )
        return "\n".join([*self._declarations.values(), head, *part.lines, "ret void", "}"])

    def start_step(self, threads: int = 0) -> None:
        """Mark a place outside all loops, at which the function may be cut.

        A step that is worth some more ``threads`` runs once for each ``%panel``.
        """
        self._steps.append((len(self.lines), threads))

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
    def counting(self, stop: int | str, step: int, carried: dict[Node, list[str]]) -> Iterator[str]:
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
        return self.offset("%context", getattr(Context, name).offset, "i8")

    def call_linked(self, callee: int, io: str) -> None:
        """Call the function with this number, whichever the link names at run time."""
        self.has_callees = True
        link = self.let(f"load ptr, ptr {self.offset('%link', 2 + callee, 'ptr')}")
        address = self.let(f"load ptr, ptr {link}")
        self.do(f"call void {address}(ptr {io}, ptr %rest, ptr %context, ptr {link})")

    def reserve(self, size: int) -> int:
        start = self.frame_size
        self.frame_size += size + -size % LANES
        return start

    def embed(self, values: np.ndarray) -> str:
        """A pointer to a copy of an array, loaded here."""
        pointer, copy = self.embed_zeros(values.shape, values.dtype)
        copy[...] = values
        return pointer

    def embed_zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[str, np.ndarray]:
        """A pointer to a new constant array, loaded here, and the array to fill."""
        memory, _ = aligned_zeros((size := math.prod(shape)) * dtype.itemsize // 8)
        array = memory.view(dtype)[:size].reshape(shape)
        return self._pooled("ptr", self._add_constant(memory)), array

    def number(self, value: float) -> str:
        """A double, loaded here. Each use has its own place, as other data need not repeat."""
        return self._pooled(SCALAR, self._add_constant(value))

    def _add_constant(self, constant: float | np.ndarray) -> int:
        self.constants.append(constant)
        return len(self.constants) - 1

    def _pooled(self, kind: str, place: int) -> str:
        return self.let(f"load {kind}, ptr {self.offset('%pool', place)}, !invariant.load !{{}}")

    def address(self, version: Node, offset: int = 0) -> str:
        """A pointer into the buffer that a node is a version of."""
        chain = [version]
        while chain[-1] not in self._buffers and chain[-1].args:
            chain.append(chain[-1].args[0])
        first = chain[-1]
        if first in self._buffers:
            place = self._buffers[first]
        elif first.op == "table":
            place = first
            self._tables[first] = self._add_constant(_aligned_copy(first.detail.stored))
        else:
            place = self.reserve(first.detail)
        self._buffers.update(dict.fromkeys(chain, place))
        if isinstance(place, Node):
            return self.offset(self._pooled("ptr", self._tables[place]), offset)
        if isinstance(place, str):
            return self.offset(place, offset)
        return self.offset("%frame", place + offset)

    @contextmanager
    def redirected(self, writes: dict[Node, str]) -> Iterator[None]:
        """A context in which some writes go to other pointers than their buffers'."""
        self._buffers |= writes
        yield
        for write in writes:
            del self._buffers[write]
