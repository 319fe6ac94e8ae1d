"""The logarithm of the gamma function, and its derivatives.

In a loop they are Stirling's series at x + 8, stepped back down. SciPy takes the rare arguments.
"""

from __future__ import annotations

import math

from ..runtime import symbols
from .elementary import libm, log, polynomial, rarely, special
from .nodes import Node, equal, where

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def _split(name: str, x: Node) -> tuple[Node, Node, Node]:
    """Split an argument between the series and SciPy.

    The results are whether the series serves, an argument for it, and SciPy's value elsewhere or
    zero.
    """
    ordinary = (x > 1e-300) & (x < 1e30)
    rare = rarely(~ordinary, symbols.special(name), x)
    return ordinary, where(ordinary, x, 1.0), rare


def _pairs(x: Node) -> list[Node]:
    """The factors of x(x + 1)...(x + 7), the outermost two first."""
    outermost = x * (x + 7.0)
    return [outermost + step * (7 - step) for step in range(4)]


def lgamma(x: Node) -> Node:
    infinite = where(equal(x, -math.inf), math.inf, x)
    if not x.domain:
        return special("gammaln", infinite)
    _, x, rare = _split("gammaln", infinite)  # the series adds lgamma(1) = 0 to a rare value
    z, (a, b, c, d) = x + 8.0, _pairs(x)
    r = 1.0 / z
    series = r * polynomial(r * r, [number / (n * (n - 1)) for n, number in _BERNOULLI.items()])
    stirling = (z - 0.5) * (log(z) - 1.0) + (series + (math.log(math.tau) - 1) / 2)
    return (stirling + rare) - log((a * b) * (c * d))


def digamma(x: Node) -> Node:
    if not x.domain:
        return special("psi", x)
    ordinary, x, rare = _split("psi", x)
    z, (a, b, c, d) = x + 8.0, _pairs(x)
    r = 1.0 / z
    series = r * (0.5 + r * polynomial(r * r, [number / n for n, number in _BERNOULLI.items()]))
    steps = (x + x + 7.0) * ((a + b) * (c * d) + (c + d) * (a * b)) / ((a * b) * (c * d))
    return where(ordinary, log(z) - series - steps, rare)


def trigamma(x: Node) -> Node:
    """The trigamma function by torch's own series, which is good to nine digits."""
    reflected = x < 0.5
    z = where(reflected, 1.0 - x, x)
    r = 1.0 / (z + 6.0)
    value = r + r * r * (0.5 + r * polynomial(r * r, [1 / 6, -1 / 30, 1 / 42]))
    for step in range(6):
        value = value + 1.0 / ((z + step) * (z + step))
    sine = libm("sin", math.pi * x)
    return where(reflected, math.pi**2 / (sine * sine) - value, value)
