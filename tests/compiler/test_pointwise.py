"""Element-wise operators: ordinary values with gradients, extreme ones, broadcasting, dtypes."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import special

from pyro_samplers.compiler import compile_function

from .agreement import assert_agrees, assert_same, examples, named, normals, shapes

EXTREMES = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-20, 45.0, -800.0]


UNARY = {
    **named(torch, "neg abs reciprocal sqrt rsqrt exp exp2 expm1 log log1p log2 log10 sigmoid"),
    **named(torch, "tanh relu lgamma digamma sign sgn floor ceil trunc round logit square frac"),
    **named(torch, "sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc erfinv i0"),
    **named(torch, "isnan isinf isposinf isneginf isfinite logical_not nan_to_num"),
    **named(special, "i1 i0e i1e erfcx ndtri log_ndtr ndtr"),
    **named(F, "softplus logsigmoid"),
    **{f"power {n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, 7, 11, 0.5, -0.5, -1, -3, 1.7)},
    "power of a number": lambda x: 2.5**x,
    "sharp softplus": lambda x: F.softplus(x, beta=3, threshold=4),
    "clamp": lambda x: x.clamp(-0.3, 0.7) + x.clamp_min(0.1) + x.clamp(max=0.2),
    "clamped logit": lambda x: x.logit(0.1),
    "round to decimals": lambda x: x.round(decimals=2),
    "numbers": lambda x: (2 - x) / 3 + 4 / x,
    "masked_fill": lambda x: x.masked_fill(x > 0, 2.0),
}
BINARY = {
    **named(torch, "fmax fmin"),
    **named(torch, "add sub mul div pow maximum minimum logaddexp xlogy copysign atan2 hypot"),
    **named(torch, "remainder fmod lt le gt ge eq ne logical_and logical_or logical_xor"),
    **named(special, "xlog1py"),
    "floor_divide": lambda x, y: x.detach() // y.detach(),
    "truncating div": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "alpha": lambda x, y: torch.add(x, y, alpha=3) * torch.rsub(x, y, alpha=2),
    "where": lambda x, y: torch.where((x > 0) & ~(y > 1) | (x > y) ^ (y < 0), x, y),
    "clamp": lambda x, y: x.clamp(y, y + 1),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2) + torch.addcdiv(y, x, y, value=3),
    "logsumexp": lambda x, y: torch.stack([x, y], -1).logsumexp(-1),
}
FINITE_ONLY = {
    "lerp": lambda x, y: torch.lerp(x, y, 0.3) + torch.lerp(x, y, x),
    "cross entropy": lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
    "weighted cross entropy": lambda x, y: F.binary_cross_entropy_with_logits(
        x, y, weight=y.detach().abs(), pos_weight=x.detach().abs()
    ),
}


def in_loop_and_alone(function):
    """Loops and scalars take different paths."""
    return lambda *args: (function(*args), function(*[arg[0] for arg in args]))


@pytest.mark.parametrize("name", UNARY)
def test_unary_values_and_gradients(name):
    assert_agrees(in_loop_and_alone(UNARY[name]), (19,))


@pytest.mark.parametrize("name", BINARY | FINITE_ONLY)
def test_binary_values_and_gradients(name):
    assert_agrees(in_loop_and_alone((BINARY | FINITE_ONLY)[name]), (19,), (19,))


@pytest.mark.parametrize(
    "function, arity",
    [
        pytest.param(function, arity, id=f"{name}/{arity}")
        for arity, table in enumerate([UNARY, BINARY], 1)
        for name, function in table.items()
    ],
)
def test_nan_and_infinity(function, arity):
    points = torch.tensor(list(itertools.product(EXTREMES, repeat=arity)))
    ordinary = normals(*points.shape)
    in_loop = compile_function(function, tuple(ordinary.T))
    assert_same(in_loop(*points.T), function(*points.T))
    alone = compile_function(function, tuple(ordinary[0]))
    assert_same(torch.stack([alone(*point) for point in points]), function(*points.T))


def test_incomplete_gamma():
    def both(a, x):
        return torch.igamma(a.exp(), x.exp()), torch.igammac(a.exp(), x.exp())

    assert_agrees(both, (9,), (9,), gradients=False)


@examples(30)
@given(shapes(), st.data())
def test_broadcasting(shape, data):
    def part():
        kept = shape[data.draw(st.integers(0, len(shape))) :]
        return tuple(data.draw(st.sampled_from([n, 1])) for n in kept)

    constant = normals(*part())
    assert_agrees(lambda x, y, z: (x * y + constant) / (z * z + 1), part(), part(), shape)


DTYPES = [torch.float64, torch.float32, torch.int64, torch.int32, torch.bool]
MIXED = {
    **named(torch, "add mul maximum eq lt logical_xor true_divide"),
    "cast": lambda x, y: x.to(y.dtype),
    "copy": lambda x, y: x.clone().copy_(y),
    "where": lambda x, y: torch.where(x > y, x, y),
    "sum": lambda x, y: x.sum(dtype=y.dtype),
    "prod": lambda x, y: x[:3].prod(0, dtype=y.dtype),
    "cumsum": lambda x, y: x.cumsum(0, dtype=torch.int64),
    "floor_divide": lambda x, y: (x * 3) // (y.long().abs() + 1),
    "remainder": lambda x, y: (x * 3) % (y.long().abs() + 2),
    "pow": lambda x, y: x.long() ** y.long(),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2.5),
    "scatter": lambda x, y: x.scatter(0, torch.tensor([1, 2]), 2.5),
}


@pytest.mark.parametrize("name", MIXED)
@examples(8)
@given(st.sampled_from(DTYPES), st.sampled_from(DTYPES))
def test_dtypes(name, first, second):
    def arguments(seed):  # quarters, which float32 holds exactly
        values = (normals(2, 11, seed=seed) * 6).round() / 4
        return values[0].to(first), values[1].to(second)

    actual = compile_function(MIXED[name], arguments(0))(*arguments(1))
    torch.testing.assert_close(actual, MIXED[name](*arguments(1)), equal_nan=True)
