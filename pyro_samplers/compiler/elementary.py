"""Elementary functions of nodes.

A scalar calls the C library. In a loop, exp and log are spelled out as arithmetic, which runs on
all lanes at once; they are good to a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from . import symbols
from .nodes import Node, Operand, apply, equal, maximum, minimum, number, where

# log 2 in two parts, of which the first multiplies small integers exactly.
_LOG2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LOG2_LOW = 1.9082149292705877e-10


def libm(name: str, *args: Operand) -> Node:
    return apply("function", *args, detail=symbols.libm(name))


def special(name: str, *args: Operand) -> Node:
    return apply("function", *args, detail=symbols.special(name))


def sqrt(x: Node) -> Node:
    return apply("sqrt", x)


def floor(x: Node) -> Node:
    return apply("floor", x)


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Horner's rule on the even and odd terms apart, which halves the chain of waits."""
    square, halves = x * x, []
    for terms in (coefficients[0::2], coefficients[1::2]):
        value = number(terms[-1])
        for coefficient in reversed(terms[:-1]):
            value = value * square + coefficient
        halves.append(value)
    return halves[0] + x * halves[1]


def _exp_parts(x: Node) -> tuple[Node, Node, Node]:
    """exp x = (1 + p)·a·b. Two powers of two reach overflow and underflow gradually."""
    x = minimum(maximum(x, -746.0), 710.0)
    k = apply("rint", x * (1 / math.log(2)))
    r = x - k * _LOG2_HIGH - k * _LOG2_LOW
    p = r * polynomial(r, [1 / math.factorial(n) for n in range(1, 14)])
    half = floor(k * 0.5)
    return p, apply("power_of_two", half), apply("power_of_two", k - half)


def exp(x: Node) -> Node:
    if not x.domain:
        return libm("exp", x)
    p, a, b = _exp_parts(x)
    return (p * a + a) * b


def expm1(x: Node) -> Node:
    if not x.domain:
        return libm("expm1", x)
    p, a, b = _exp_parts(x)
    return where(x > 40.0, exp(x), p * (a * b) + (a * b - 1.0))


def log(x: Node) -> Node:
    if not x.domain:
        return libm("log", x)
    subnormal = x < 2.0**-1022
    normal = where(subnormal, x * 2.0**54, x)
    mantissa = apply("mantissa", normal)
    high = mantissa > math.sqrt(2)
    mantissa = where(high, mantissa * 0.5, mantissa)
    k = apply("exponent", normal) + high - where(subnormal, 54.0, 0.0)
    s = (mantissa - 1.0) / (mantissa + 1.0)  # log m = 2 artanh s
    value = k * math.log(2) + s * polynomial(s * s, [2 / n for n in range(1, 23, 2)])
    return where(x > 0.0, where(x < math.inf, value, x), where(equal(x, 0.0), -math.inf, math.nan))


def log1p(x: Node) -> Node:
    if not x.domain:
        return libm("log1p", x)
    rounded = x + 1.0
    lost = x - (rounded - 1.0)
    return log(rounded) + where((rounded > 0.0) & (rounded < math.inf), lost / rounded, 0.0)


def sigmoid(x: Node) -> Node:
    small = exp(-abs(x))  # shared with softplus
    return where(x < 0.0, small, 1.0) / (small + 1.0)


def softplus(x: Node) -> Node:
    return maximum(x, 0.0) + log1p(exp(-abs(x)))


def tanh(x: Node) -> Node:
    if not x.domain:
        return libm("tanh", x)
    t = expm1(abs(x) * -2.0)
    return apply("copysign", t / (t + 2.0), x)


def power(x: Node, exponent: Node) -> Node:
    if exponent.op == "constant":
        n = exponent.detail
        if n in (0, 1, 2, 3, 4):
            return math.prod([x] * int(n), start=number(1.0))
        if n in (-0.5, -1, -2, -3):
            return 1.0 / power(x, number(-n))
        if n == 0.5:
            return sqrt(x)
    return libm("pow", x, exponent)


def lgamma(x: Node) -> Node:
    return where(equal(abs(x), math.inf), math.inf, special("gammaln", x))


def digamma(x: Node) -> Node:
    return special("psi", x)


def trigamma(x: Node) -> Node:
    """Torch's own series, which is good to nine digits."""
    reflected = x < 0.5
    z = where(reflected, 1.0 - x, x)
    r = 1.0 / (z + 6.0)
    value = r + r * r * (0.5 + r * polynomial(r * r, [1 / 6, -1 / 30, 1 / 42]))
    for step in range(6):
        value = value + 1.0 / ((z + step) * (z + step))
    sine = libm("sin", math.pi * x)
    return where(reflected, math.pi**2 / (sine * sine) - value, value)
