"""Calls of BLAS and LAPACK, which see a row-major matrix as its transpose."""

from __future__ import annotations

import struct
from typing import NamedTuple

from ..ir import memory
from ..ir.arrays import Array
from ..ir.nodes import Node
from ..runtime.blas_panels import in_panels
from ..runtime.symbols import Symbol, lapack_integer_bytes


class Input(NamedTuple):
    """An argument that points into a buffer which the routine reads."""

    buffer: Node
    offset: int


class Output(NamedTuple):
    """An argument that points into the buffer which the routine writes."""

    offset: int = 0


def call(
    symbol: Symbol, output: Node, *arguments: str | int | float | Array | Input | Output
) -> Node:
    """Call a Fortran routine, and return the new version of ``output``.

    Arrays are read-only arguments.
    """
    operands, passed = [output], list[object]()
    if panelled := in_panels(symbol, arguments):
        symbol, passed = panelled[0], [panelled[1]]
    for argument in arguments:
        if isinstance(argument, Array | Input):
            buffer, offset = argument.region() if isinstance(argument, Array) else argument
            passed.append(memory.Address(len(operands), offset))
            operands.append(buffer)
        elif isinstance(argument, Output):
            passed.append(memory.Address(0, argument.offset))
        elif isinstance(argument, str):
            passed.append(argument.encode())
        else:
            # A routine with 32-bit integers reads the low half, which comes first.
            passed.append(struct.pack("<q" if isinstance(argument, int) else "d", argument))
    return memory.call(symbol, tuple(operands), *passed)


def writable(x: Array, *others: Array, spare: int = 0) -> Node:
    """A new buffer that starts with a copy of ``x``, for a routine that also reads ``others``."""
    storage = x.contiguous().storage
    depth = max(array.storage.depth for array in (x, *others))
    return storage.store_in(memory.allocate(x.size + spare, depth), 0)


def untransposed(matrix: Array) -> tuple[Array, bool]:
    """The matrix, or its transpose if that is the one which lies in row-major order."""
    # What is not in memory yet is best written in the order in which it is computed.
    unwritten = any(window.strides[-1:] > (1,) for window in matrix.storage.pieces)
    flipped = not matrix.is_dense and matrix.mT.is_dense and not unwritten
    return (matrix.mT if flipped else matrix), flipped


def integer(buffer: Node, offset: int, position: int = 0) -> Node:
    """One of the integers that a routine wrote at an offset."""
    return Node("integer", (buffer,), (offset, position * lapack_integer_bytes() // 4))
