"""What a loop carries from pass to pass: partial results, one for each lane."""

from __future__ import annotations

import math

from ..ir.memory import IDENTITIES, LANES
from ..runtime import symbols
from .assembly import SCALAR, VECTOR
from .instructions import Vectors

State = list[str]

# A sum of log(1 + x) is the logarithm of one product, kept as 2^shift · (1 + excess) so that tiny
# terms keep their digits. After a shift the excess still dwarfs the 1.
_SHIFT_ABOVE, _SHIFT = 2.0**600, 500.0


def start(vectors: Vectors, combine: str) -> State:
    return [vectors.constant(IDENTITIES[combine])] * (2 if combine == "log1p" else 1)


def resume(vectors: Vectors, combine: str, lanes: str) -> State:
    """The state that has taken in some finished totals, one in each lane."""
    if combine != "log1p":
        return [lanes]
    return [vectors.constant(0.0), vectors.compute("div", lanes, vectors.constant(math.log(2)))]


def update(vectors: Vectors, combine: str, state: State, value: str) -> State:
    compute, constant = vectors.compute, vectors.constant
    if combine != "log1p":
        return [compute(combine, state[0], value)]
    excess, shift = state
    excess = compute("add", compute("mul", excess, compute("add", value, constant(1.0))), value)
    large = vectors.code.let(f"fcmp ogt {VECTOR} {excess}, {constant(_SHIFT_ABOVE)}")
    return [
        vectors.select(large, compute("mul", excess, constant(2.0**-_SHIFT)), excess),
        compute("add", shift, vectors.select(large, constant(_SHIFT), constant(0.0))),
    ]


def finish(vectors: Vectors, combine: str, state: State) -> str:
    lanes = state[0]
    if combine == "log1p":
        shifted = vectors.compute("mul", state[1], vectors.constant(math.log(2)))
        logarithms = vectors.function(symbols.libm("log1p"), [lanes])
        combine, lanes = "add", vectors.compute("add", logarithms, shifted)
    if combine in ("add", "mul"):
        name, first = f"f{combine}", [(SCALAR, vectors.scalars.constant(IDENTITIES[combine]))]
    else:
        name, first = f"f{combine}imum", []
    name = f"vector.reduce.{name}.{vectors.suffix}"
    return vectors.code.intrinsic(name, SCALAR, *first, (VECTOR, lanes))


def running(vectors: Vectors, combine: str, state: State, value: str) -> tuple[State, str]:
    """The new state, and the running total at each lane."""
    identity = vectors.constant(IDENTITIES[combine])
    for power in range(LANES.bit_length() - 1):
        half = 1 << power  # the upper half of each block takes in the total of the lower half
        sources = [i - i % half - 1 if i & half else LANES + i for i in range(LANES)]
        value = vectors.compute(combine, value, vectors.shuffle(value, identity, sources))
    last = vectors.shuffle(value, "poison", [LANES - 1] * LANES)
    return update(vectors, combine, state, last), vectors.compute(combine, state[0], value)


def running_in_order(vectors: Vectors, combine: str, state: State, value: str) -> tuple[State, str]:
    """The new state and the running total at each lane, rounded as by a plain loop."""
    total = result = state[0]
    for lane in range(LANES):
        total = vectors.compute(combine, total, vectors.shuffle(value, "poison", [lane] * LANES))
        result = vectors.shuffle(result, total, [i + LANES * (i == lane) for i in range(LANES)])
    return [total], result
