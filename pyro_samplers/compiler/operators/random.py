"""Random numbers, from NumPy's generators: the same distributions as torch's, but other draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..ir import memory
from ..ir.arrays import Array, elementwise
from ..ir.elementary import exp, floor, libm, log, sin_of_acute, sqrt
from ..ir.nodes import Node, maximum, where
from ..runtime import symbols
from ..trace.tape import NotCompilable
from .reductions import first_extreme, sum_
from .rules import Effects, rule

# In vectors a normal takes a third of the time of NumPy's ziggurat, but its code must be compiled.
_MANY_NORMALS = 128


def _standard(effects: Effects, distribution: str, shape: Sequence[int]) -> Array:
    size = math.prod(shape)
    symbol = symbols.numpy_random(f"standard_{distribution}_fill")
    buffer = memory.allocate(size, effects.depth)
    buffer = memory.call(symbol, (buffer,), memory.GENERATOR, size, memory.Address(0))
    return Array.in_memory(shape, buffer)


def _each(effects: Effects, name: str, kinds: str, valid: Array, *parameters: Array) -> Array:
    """Draw each element by one call of a sampler.

    NumPy's samplers may never return on a bad parameter, so that gives NaN here.

    ``kinds`` are the LLVM types of the draw and of the parameters.
    """
    regions = [elementwise(where, valid, parameter, 1.0).region() for parameter in parameters]
    buffers, offsets = zip(*regions, strict=True)
    detail = memory.Draws(symbols.numpy_random(name), valid.size, kinds.split(), offsets)
    draws = Node("draws", (memory.allocate(valid.size, effects.depth), *buffers), detail)
    return elementwise(where, valid, Array.in_memory(valid.shape, draws), math.nan)


def _is_moderate(x: Node) -> Node:
    return (x >= 0.0) & (x < 1e18)


def _shape(size: Any) -> tuple[int, ...]:
    return size.shape if isinstance(size, Array) else size


@rule("randn", "randn_like", effects=True)
def randn(effects: Effects, size: Any, **options: Any) -> Array:
    shape = _shape(size)
    if (count := math.prod(shape)) < _MANY_NORMALS:
        return _standard(effects, "normal", shape)
    uniforms = _standard(effects, "uniform", (2, (count + 1) // 2))
    normals = Array.dense(uniforms.shape)
    for row, cell in enumerate(_box_muller(*[uniforms.select(0, i).cells()[0] for i in (0, 1)])):
        normals.select(0, row).place([cell])
    return Array.in_memory(shape, *normals.region())


def _box_muller(u: Node, v: Node) -> tuple[Node, Node]:
    """Two independent normals from two uniforms, by way of half the angle."""
    radius, half = sqrt(log(1.0 - u) * -2.0), (v - 0.5) * math.pi
    sine, cosine = sin_of_acute(half), sin_of_acute(math.pi / 2 - abs(half))
    return radius * (cosine * cosine - sine * sine), radius * (2.0 * sine * cosine)


@rule("rand", "rand_like", effects=True)
def rand(effects: Effects, size: Any, **options: Any) -> Array:
    return _standard(effects, "uniform", _shape(size))


@rule("randint", effects=True)
def randint(effects: Effects, *args: Any, **options: Any) -> Array:
    low, high, size = args if len(args) == 3 else (0, *args)
    return elementwise(lambda u: floor(u * (high - low)) + low, rand(effects, size))


@rule("normal", effects=True)
def normal(effects: Effects, mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Array:
    size = elementwise(maximum, mean, std) if size is None else size
    return elementwise(lambda z, mean, std: mean + std * z, randn(effects, size), mean, std)


@rule("normal_", effects=True)
def normal_(effects: Effects, x: Array, mean: float = 0, std: float = 1, **options: Any) -> Array:
    return normal(effects, mean, std, x.shape)


@rule("log_normal", effects=True)
def log_normal(
    effects: Effects, x: Array, mean: float = 1, std: float = 2, **options: Any
) -> Array:
    return elementwise(exp, normal_(effects, x, mean, std))


@rule("uniform", effects=True)
def uniform(effects: Effects, x: Array, low: float = 0, high: float = 1, **options: Any) -> Array:
    return elementwise(lambda u: low + (high - low) * u, rand(effects, x))


@rule("exponential", effects=True)
def exponential(effects: Effects, x: Array, rate: float = 1, **options: Any) -> Array:
    return elementwise(lambda e: e / rate, _standard(effects, "exponential", x.shape))


@rule("cauchy", effects=True)
def cauchy(
    effects: Effects, x: Array, median: float = 0, sigma: float = 1, **options: Any
) -> Array:
    return elementwise(
        lambda u: median + sigma * libm("tan", math.pi * (u - 0.5)), rand(effects, x)
    )


@rule("bernoulli", effects=True)
def bernoulli(effects: Effects, x: Array, probability: Any = None, **options: Any) -> Array:
    probability = x if probability is None else probability
    return elementwise(lambda u, p: u < p, rand(effects, x), probability)


@rule("bernoulli_", effects=True)
def bernoulli_(effects: Effects, x: Array, probability: Any = 0.5, **options: Any) -> Array:
    return bernoulli(effects, x, probability)


@rule("poisson", effects=True)
def poisson(effects: Effects, rate: Array, generator: None = None) -> Array:
    return _each(effects, "poisson", "i64 double", elementwise(_is_moderate, rate), rate)


@rule("binomial", effects=True)
def binomial(effects: Effects, count: Array, probability: Array, generator: None = None) -> Array:
    valid = elementwise(lambda n, p: _is_moderate(n) & (p >= 0.0) & (p <= 1.0), count, probability)
    return _each(effects, "binomial", "i64 double i64", valid, probability, count)


@rule("_standard_gamma", effects=True)
def standard_gamma(effects: Effects, concentration: Array, generator: None = None) -> Array:
    valid = elementwise(_is_moderate, concentration)
    draws = _each(effects, "standard_gamma", "double double", valid, concentration)
    return elementwise(maximum, draws, 2.0**-1022)


@rule("_sample_dirichlet", effects=True)
def dirichlet(effects: Effects, concentration: Array, generator: None = None) -> Array:
    draws = standard_gamma(effects, concentration)
    return elementwise(lambda x, mass: x / mass, draws, sum_(draws, -1, True))


@rule("multinomial", effects=True)
def multinomial(
    effects: Effects, weights: Array, count: int, replacement: bool = False, **options: Any
) -> Array:
    if count > 1 and not replacement:
        raise NotCompilable("it draws categories without replacement")
    # The category whose exponential clock rings first.
    clocks = _standard(effects, "exponential", (*weights.shape[:-1], count, weights.shape[-1]))
    scores = elementwise(lambda weight, clock: log(weight / clock), weights.unsqueeze(-2), clocks)
    return first_extreme("max", scores, -1)
