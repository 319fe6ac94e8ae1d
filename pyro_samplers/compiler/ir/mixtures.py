"""The logsumexp of a few terms, as in a mixture or the forward algorithm.

It shares its exponentials with its gradient, and a chain of them takes few logarithms: a term
that came from the last step stays in two parts, rest + log(mass).
"""

from __future__ import annotations

from functools import reduce

from .elementary import Logarithm, LogSumExp, exp, log, log1p_of_fraction, mixture_of
from .nodes import ONE, ZERO, Node, apply, equal, maximum, where

_MAX_MASS = 2.0**60
_MAX_ADDITIONS = 3  # between one logsumexp and the next


def log_sum_exp(*terms: Node) -> Node:
    rests, masses, bounds = zip(*map(_in_parts, terms), strict=True)
    if len(terms) == 2:
        x, y = rests
        peak, lesser = where(x < y, y, x), exp(-abs(_gap(x, y)), nonpositive=True)
        units = [where(x < y, lesser, 1.0), where(x < y, 1.0, lesser)]
    else:
        peak = reduce(maximum, rests)
        units = [exp(_gap(rest, peak), nonpositive=True) for rest in rests]
    weights = [unit * mass for unit, mass in zip(units, masses, strict=True)]
    if bounds == (1, 1) and peak.domain:
        mass, excess, logarithm = lesser + 1.0, lesser, log1p_of_fraction(lesser)
    else:
        mass = sum(weights, ZERO)
        excess, logarithm = mass - 1.0, log(mass)
    inverse_mass = ((peak - peak) + 1.0) / mass  # no gradient at infinity
    mixture = LogSumExp(tuple(zip(terms, weights, strict=True)), mass, inverse_mass, sum(bounds))
    return apply("known", peak + logarithm, detail=Logarithm(peak, excess, mixture))


def _gap(x: Node, y: Node) -> Node:
    return where(equal(x, y), 0.0, x - y)  # also between equal infinities


def _in_parts(term: Node, additions: int = _MAX_ADDITIONS) -> tuple[Node, Node, float]:
    """Split a term into the rest, the mass, and a bound on the mass."""
    mixture = mixture_of(term)
    if mixture and mixture.bound < _MAX_MASS:
        return term.detail.rest, mixture.mass, mixture.bound
    if term.op == "add" and additions:
        for inner, other in (term.args, term.args[::-1]):
            rest, mass, bound = _in_parts(inner, additions - 1)
            if mass is not ONE:
                return rest + other, mass, bound
    return term, ONE, 1
