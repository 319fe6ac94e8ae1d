"""LLVM instructions for element-wise nodes, on scalars or on vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..ir.memory import GENERATOR, LANES
from ..ir.nodes import Node
from ..runtime.symbols import Symbol
from .assembly import SCALAR, VECTOR, Assembly, literal

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTRINSICS = {"abs": "fabs", "max": "maximum", "min": "minimum", "fence": "arithmetic.fence"}
_INTRINSICS |= {name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")}
_UNLIKELY = '!{!"branch_weights", i32 1, i32 2000}'
_LITERALS = {0.0, 1.0, -1.0}  # LLVM simplifies with these. Any other number may come from data.
_TWO_52 = 2.0**52  # adding it moves a small integer into the low bits


def _is_literal(node: Node) -> bool:
    return node.op == "constant" and node.detail in _LITERALS


class Scalars:
    """The values of the scalar nodes emitted so far."""

    real, integer, boolean, suffix = SCALAR, "i64", "i1", "f64"
    single = "float"

    def __init__(self, code: Assembly) -> None:
        self.code = code
        self.values: dict[Node, str] = {}
        self.flags: dict[Node, str] = {}  # truths, as i1

    def constant(self, value: float | int) -> str:
        return literal(value) if isinstance(value, float) else str(value)

    def value(self, node: Node) -> str:
        if node.op == "constant":
            return (
                self.constant(node.detail) if _is_literal(node) else self.code.number(node.detail)
            )
        if node in self.flags:
            one, zero = (f"{self.real} {self.constant(value)}" for value in (1.0, 0.0))
            return self.code.let(f"select {self.boolean} {self.flags[node]}, {one}, {zero}")
        return self.values[node]

    def flag(self, node: Node) -> str:
        if node in self.flags:
            return self.flags[node]
        return self.code.let(f"fcmp une {self.real} {self.value(node)}, zeroinitializer")

    def index(self, node: Node) -> str:
        return self.code.let(f"fptosi {self.real} {self.value(node)} to {self.integer}")

    def emit(self, node: Node) -> None:
        op, let = node.op, self.code.let
        if op in _COMPARISONS:
            operands = ", ".join(map(self.value, node.args))
            self.flags[node] = let(f"fcmp {_COMPARISONS[op]} {self.real} {operands}")
        elif op in ("and", "or"):
            self.flags[node] = let(f"{op} {self.boolean} {', '.join(map(self.flag, node.args))}")
        elif op == "not":
            self.flags[node] = let(
                f"icmp eq {self.boolean} {self.flag(node.args[0])}, zeroinitializer"
            )
        elif op == "bit":  # of a whole number, moved to the sign, which a blend reads
            whole = self.compute("add", self.value(node.args[0]), self.constant(_TWO_52))
            bits = let(f"bitcast {self.real} {whole} to {self.integer}")
            moved = let(f"shl {self.integer} {bits}, {self.constant(63 - node.detail)}")
            self.flags[node] = let(f"icmp slt {self.integer} {moved}, zeroinitializer")
        elif op == "select":
            self.values[node] = self.select(
                self.flag(node.args[0]), *map(self.value, node.args[1:])
            )
        elif op == "known":
            self.values[node] = self.value(node.args[0])
        elif op == "function":
            self.values[node] = self.function(node.detail, [self.value(arg) for arg in node.args])
        else:
            self.values[node] = self.compute(op, *map(self.value, node.args))

    def select(self, flag: str, if_true: str, if_false: str) -> str:
        real = self.real
        return self.code.let(f"select {self.boolean} {flag}, {real} {if_true}, {real} {if_false}")

    def compute(self, op: str, *operands: str) -> str:
        if op in _ARITHMETIC:  # no flag that assumes finite values: rejection rests on NaN
            return self.code.let(f"{_ARITHMETIC[op]} contract {self.real} {', '.join(operands)}")
        if op in _INTRINSICS:
            typed = [(self.real, operand) for operand in operands]
            return self.code.intrinsic(f"{_INTRINSICS[op]}.{self.suffix}", self.real, *typed)
        (x,) = operands
        if op == "to_float32":
            narrow = self.code.let(f"fptrunc {self.real} {x} to {self.single}")
            return self.code.let(f"fpext {self.single} {narrow} to {self.real}")
        if op == "power_of_two":  # whose biased exponent is in the low bits
            return self._bitwise(x, shl=52)
        if op == "mantissa":
            return self._bitwise(x, and_=2**52 - 1, or_=1023 << 52)
        biased = self._bitwise(x, lshr=52, or_=(1023 + 52) << 52)  # the exponent, plus 2^52 + 1023
        return self.compute("sub", biased, self.constant(_TWO_52 + 1023))

    def function(self, symbol: Symbol, operands: list[str]) -> str:
        # SciPy's functions take a flag last, which the C library's do not look at.
        arguments = "".join(f"double {operand}, " for operand in operands)
        return self.code.let(f"call double {symbol}({arguments}i32 0) memory(none)")

    def generator(self) -> str:
        self.code.draws = True
        return self.code.let(f"load ptr, ptr {self.code.context_field(GENERATOR)}")

    def _bitwise(self, x: str, **steps: int) -> str:
        bits = self.code.let(f"bitcast {self.real} {x} to {self.integer}")
        for op, operand in steps.items():
            bits = self.code.let(f"{op.strip('_')} {self.integer} {bits}, {self.constant(operand)}")
        return self.code.let(f"bitcast {self.integer} {bits} to {self.real}")


class Vectors(Scalars):
    """The values within one sweep, where scalars are spread over the lanes as needed."""

    real, integer, boolean = VECTOR, f"<{LANES} x i64>", f"<{LANES} x i1>"
    single, suffix = f"<{LANES} x float>", f"v{LANES}f64"

    def __init__(self, scalars: Scalars, read_column: Callable[[Node], str] | None = None) -> None:
        super().__init__(scalars.code)
        self.scalars, self._read_column = scalars, read_column

    def constant(self, value: float | int) -> str:
        return f"splat ({SCALAR if isinstance(value, float) else 'i64'} {super().constant(value)})"

    def value(self, node: Node) -> str:
        if node.op == "column" and self._read_column:
            return self._read_column(node)
        if not node.domain and node not in self.values and not _is_literal(node):
            self.values[node] = self.spread(self.scalars.value(node))
        return self.values.get(node) or super().value(node)

    def emit(self, node: Node) -> None:
        if node.op != "rarely":
            return super().emit(node)
        code, flag = self.code, self.flag(node.args[0])
        operands = [self.value(arg) for arg in node.args[1:]]
        before, rare, after = (code.name() for _ in range(3))
        needed = code.intrinsic(f"vector.reduce.or.v{LANES}i1", "i1", (self.boolean, flag))
        code.enter(before)
        code.enter(rare, f"i1 {needed}, label {rare}, label {after}, !prof {_UNLIKELY}")
        value = self.select(flag, self.function(node.detail, operands), "zeroinitializer")
        code.enter(after)
        self.values[node] = code.let(f"phi {VECTOR} [zeroinitializer, {before}], [{value}, {rare}]")

    def shuffle(self, first: str, second: str, sources: Iterable[int]) -> str:
        lanes = ", ".join(f"i32 {source}" for source in sources)
        vectors = f"{VECTOR} {first}, {VECTOR} {second}"
        return self.code.let(f"shufflevector {vectors}, <{LANES} x i32> <{lanes}>")

    def spread(self, scalar: str, kind: str = SCALAR) -> str:
        vector = f"<{LANES} x {kind}>"
        first = self.code.let(f"insertelement {vector} poison, {kind} {scalar}, i32 0")
        zeros = f"<{LANES} x i32> zeroinitializer"
        return self.code.let(f"shufflevector {vector} {first}, {vector} poison, {zeros}")

    def lane(self, vector: str, lane: int, kind: str = VECTOR) -> str:
        return self.code.let(f"extractelement {kind} {vector}, i32 {lane}")

    def function(self, symbol: Symbol, operands: list[str]) -> str:
        result = "poison"
        for lane in range(LANES):
            value = self.scalars.function(symbol, [self.lane(x, lane) for x in operands])
            result = self.code.let(f"insertelement {VECTOR} {result}, double {value}, i32 {lane}")
        return result
