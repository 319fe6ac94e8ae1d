"""Elementary functions of nodes.

A scalar calls the C library. In a loop they are spelled out as arithmetic, which runs on
all lanes at once; they are good to a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ..runtime import symbols
from .memory import data_behind
from .nodes import (
    ONE,
    Node,
    Operand,
    apply,
    column,
    column_values,
    equal,
    maximum,
    minimum,
    number,
    shared,
    unequal,
    where,
)

# Constants in parts, of which all but the last multiply small integers exactly.
_LOG2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LOG2_LOW = 1.9082149292705877e-10
_PI_PARTS = 3.14159265346825122833, 1.21542010126079319532e-10, 4.04453249759190126308e-21
_OVERFLOW, _UNDERFLOW = 709.782712893384, -745.1332191019411  # of exp
_MAX_BY_SQUARING = 255  # the error of repeated squaring grows with the exponent
_ROUNDER = 1.5 * 2**52 + 1023  # adding it rounds, and leaves a biased exponent in the low bits


class Exponential(NamedTuple):
    """The detail of a ``known`` node whose value is exp(exponent)."""

    exponent: Node


class LogSumExp(NamedTuple):
    """The inside of a logsumexp: its weights add up to ``mass``, which is from 1 to ``bound``."""

    weights: tuple[tuple[Node, Node], ...]  # each term, with its weight
    mass: Node
    inverse_mass: Node
    bound: float


class Logarithm(NamedTuple):
    """The detail of a ``known`` node whose value is rest + log(1 + excess).

    The excess is small and at most barely negative, so a sum of such nodes can multiply instead.
    For a logsumexp, ``mixture`` tells more.
    """

    rest: Node
    excess: Node
    mixture: LogSumExp | None = None


def mixture_of(node: Node) -> LogSumExp | None:
    return node.detail.mixture if isinstance(node.detail, Logarithm) else None


def _economised(series: list[float], terms: int, low: float, high: float) -> list[float]:
    """The shorter polynomial that strays least from a power series on an interval."""
    tail = Polynomial([0.0] * terms + series[terms:]).convert([low, high], Chebyshev)
    return (np.array(series[:terms]) + tail.truncate(terms).convert(kind=Polynomial).coef).tolist()


_EXP_SERIES = _economised([1 / math.factorial(n) for n in range(2, 18)], 10, -0.3466, 0.3466)
_SIN_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11)]
_LOG_SERIES = _economised([2 / n for n in range(3, 31, 2)], 7, 0.0, 0.02944)


def libm(name: str, *args: Operand) -> Node:
    return apply("function", *args, detail=symbols.libm(name))


def special(name: str, *args: Operand) -> Node:
    return apply("function", *args, detail=symbols.special(name))


def rarely(needed: Node, symbol: symbols.Symbol, *args: Node) -> Node:
    """A C function in the lanes that need it and zero in the others. Most passes skip the call."""
    domain = max(arg.domain for arg in args)
    return shared("rarely", (needed, *args), symbol, domain)


def sqrt(x: Node) -> Node:
    return apply("sqrt", x)


def floor(x: Node) -> Node:
    return apply("floor", x)


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """A polynomial's value by Estrin's scheme.

    Neighbours are paired, so that few steps wait for one another.
    """
    terms = [number(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [apply("mul", x, terms[i + 1]) + terms[i] for i in range(0, len(terms) - 1, 2)]
        terms, x = pairs + terms[2 * len(pairs) :], apply("mul", x, x)
    return terms[0]


def _exp_parts(x: Node, nonpositive: bool) -> tuple[Node, Node, Node]:
    """The p, a and b in exp x = (1 + p)·a·b.

    Two powers of two reach overflow and underflow gradually.
    """
    x = maximum(x, -746.0) if nonpositive else minimum(maximum(x, -746.0), 710.0)
    below = ONE if nonpositive else x < 0.0
    rounder, b = where(below, _ROUNDER + 54, _ROUNDER - 54), where(below, 2.0**-54, 2.0**54)
    rounded = x * (1 / math.log(2)) + rounder
    k = rounded - rounder
    r = x - k * _LOG2_HIGH - k * _LOG2_LOW
    return r + (r * r) * polynomial(r, _EXP_SERIES), apply("power_of_two", rounded), b


def exp(x: Node, nonpositive: bool = False) -> Node:
    if x.op == "sub" and (mixture := mixture_of(x.args[1])):  # the gradient of a logsumexp
        for term, weight in mixture.weights:
            if term is x.args[0]:
                return weight * mixture.inverse_mass
    if x.domain:
        p, a, b = _exp_parts(x, nonpositive)
        value = apply("mul", p * a + a, b)
    else:
        value = libm("exp", x)
    return apply("known", value, detail=Exponential(x))


def expm1(x: Node, nonpositive: bool = False) -> Node:
    if not x.domain:
        return libm("expm1", x)
    p, a, b = _exp_parts(x, nonpositive)
    scale = apply("mul", a, b)
    value = p * scale + (scale - 1.0)
    return value if nonpositive else where(x > 40.0, exp(x), value)


def _twice_artanh(s: Node) -> Node:
    """log((1 + s) / (1 - s)), for a ratio between √½ and √2."""
    square = s * s
    return s * (2.0 + square * polynomial(square, _LOG_SERIES))


def _binary(x: Node) -> tuple[Node, Node]:
    """Split x into m·2^k, with m in [1, 2). Where log x is not finite, k is that."""
    subnormal = x < 2.0**-1022
    normal = where(subnormal, apply("mul", x, 2.0**54), x)
    k = apply("exponent", normal) - where(subnormal, 54.0, 0.0)
    k = where(x > 0.0, where(x < math.inf, k, x), where(equal(x, 0.0), -math.inf, math.nan))
    return apply("mantissa", normal), k


def log(x: Node) -> Node:
    if isinstance(x.detail, Exponential):
        x = x.detail.exponent
        return where(x > _OVERFLOW, math.inf, where(x < _UNDERFLOW, -math.inf, x))
    if not x.domain:
        return libm("log", x)
    for data, other in (x.args, x.args[::-1]) if x.op == "mul" else ():  # as with an exposure
        if data.op == "column" and isinstance(other.detail, Exponential):
            if (column_values(data) >= 0).all():
                edge = where(equal(x, 0.0), -math.inf, x)
                return where((x > 0.0) & (x < math.inf), log(data) + other.detail.exponent, edge)
    if x.op == "column":
        with np.errstate(all="ignore"):
            return column(np.log(column_values(x)))
    mantissa, k = _binary(x)
    high = mantissa > math.sqrt(2)
    centre = where(high, 2.0, 1.0)
    value = (k + high) * math.log(2) + _twice_artanh((mantissa - centre) / (mantissa + centre))
    return apply("known", value, detail=Logarithm(k * math.log(2), mantissa - 1.0))


def log1p(x: Node) -> Node:
    if not x.domain:
        return libm("log1p", x)
    rounded, small = x + 1.0, (x > -(2.0**-20)) & (x < 1.0)
    lost = where((rounded > 0.0) & (rounded < math.inf), (x - (rounded - 1.0)) / rounded, 0.0)
    rest, excess, _ = log(rounded).detail
    parts = Logarithm(where(small, 0.0, rest), where(small, x, excess))
    return apply("known", log(rounded) + lost, detail=parts)


def log1p_of_fraction(x: Node) -> Node:
    """The value of log(1 + x), for x between 0 and 1."""
    if not x.domain:
        return libm("log1p", x)
    high = x > math.sqrt(2) - 1
    s = (x - high) / (x + where(high, 3.0, 2.0))
    return _twice_artanh(s) + where(high, math.log(2), 0.0)


def sigmoid(x: Node) -> Node:
    small = exp(-abs(x), nonpositive=True)  # shared with softplus
    return where(x < 0.0, small, 1.0) / (small + 1.0)


def softplus(x: Node) -> Node:
    rest, small = maximum(x, 0.0), exp(-abs(x), nonpositive=True)
    return apply("known", rest + log1p_of_fraction(small), detail=Logarithm(rest, small))


def log_add_exp(x: Node, y: Node) -> Node:
    return where(equal(x, y), x + math.log(2), maximum(x, y) + softplus(-abs(x - y)))


def tanh(x: Node) -> Node:
    if not x.domain:
        return libm("tanh", x)
    t = expm1(abs(x) * -2.0, nonpositive=True)
    return apply("copysign", t / (t + 2.0), x)


def power(x: Node, exponent: Node) -> Node:
    if exponent.op == "constant":
        n = exponent.detail
        if n in range(9):
            return math.prod([x] * int(n), start=number(1.0))
        if n in (-0.5, -1, -2, -3):
            return 1.0 / power(x, number(-n))
        if n == 0.5:
            return sqrt(x)
    if not x.domain and not exponent.domain:
        return libm("pow", x, exponent)
    known = data_behind(exponent)
    is_whole = known is not None and (known == known.round()).all()
    if known is not None and is_whole and abs(known).max() <= _MAX_BY_SQUARING:
        return _by_squaring(x, exponent, known)
    fractional = unequal(exponent - floor(exponent), 0.0)
    ordinary = (x >= 0.0) & fractional  # the C library keeps the powers of integers exact
    if known is not None and not is_whole:  # so these are no integers
        ordinary |= (x > 0.0) & (x < math.inf)
    ordinary &= abs(exponent) < math.inf
    rare = rarely(~ordinary, symbols.libm("pow"), x, exponent)
    return where(ordinary, exp(apply("mul", log(x), exponent)), rare)


def _by_squaring(x: Node, exponent: Node, known: np.ndarray) -> Node:
    """A power whose exponent is one of these whole numbers."""
    size, result = abs(exponent) if known.min() < 0 else exponent, ONE
    for place in range(int(abs(known).max()).bit_length()):
        is_constant = size.op == "constant"
        is_set = (
            number(int(size.detail) >> place & 1)
            if is_constant
            else apply("bit", size, detail=place)
        )
        factor = where(is_set, x, 1.0)
        result, x = factor if result is ONE else apply("mul", result, factor), apply("mul", x, x)
    return where(exponent < 0.0, apply("div", 1.0, result), result) if known.min() < 0 else result


def sin_of_acute(x: Node) -> Node:
    """The value of sin(x), for x between -π/2 and π/2."""
    return x + x * (x * x * polynomial(x * x, _SIN_SERIES))


def _wave(name: str, x: Node, phase: float) -> Node:
    """sin(x + phase·π)."""
    if not x.domain:
        return libm(name, x)
    k = apply("rint", x * (1 / math.pi) + phase)
    r = x
    for part in _PI_PARTS:
        r = r - (k - phase) * part
    value = sin_of_acute(r)
    signed = where(equal(k, 2.0 * floor(k * 0.5)), value, -value)
    ordinary = abs(x) < 1e5
    return where(ordinary, signed, rarely(~ordinary, symbols.libm(name), x))


def sin(x: Node) -> Node:
    return _wave("sin", x, 0.0)


def cos(x: Node) -> Node:
    return _wave("cos", x, 0.5)
