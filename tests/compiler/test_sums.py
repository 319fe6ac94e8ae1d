"""Sums that are folded at compile time, or that take one logarithm for the whole loop."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pyro_samplers.compiler import compile_function

from .agreement import assert_agrees, assert_same, examples, normals, with_gradients

TERMS = [
    lambda residual, weight: residual,
    lambda residual, weight: residual**2,
    lambda residual, weight: residual**2 * weight,  # some weights are negative
    lambda residual, weight: (residual / weight) ** 2 - 3,
    lambda residual, weight: residual * weight + residual**3,
    lambda residual, weight: residual * (residual + weight),
]


@examples(30)
@given(
    st.sampled_from(TERMS),
    st.sampled_from([5, 19, 200]),
    st.sampled_from([1, 3, 14]),
    st.booleans(),
)
def test_regressions(term, rows, columns, collinear):
    x, y, weight = normals(rows, columns), normals(rows, seed=1), normals(rows, seed=2)
    x = x[:, :1].expand_as(x) if collinear else x
    assert_agrees(lambda b, s: term((y - x @ b - s) / s.exp(), weight).sum(), (columns,), ())


@pytest.mark.parametrize("weighted", [False, True])
def test_a_wide_regression(weighted):
    x, y, weight = normals(200, 20), normals(200, seed=1), normals(200, seed=2).exp() ** weighted
    assert_agrees(lambda b, s: (weight * (y - x @ b - s) ** 2).sum(), (20,), ())


@pytest.mark.parametrize("rows", [20, 200])
def test_a_separated_row_does_not_swallow_the_others(rows):
    """That would be a false mode wherever a coefficient has a heavy tail."""
    x, y = normals(rows, 2), (normals(rows, seed=1) > 0).double()
    x[:, 1], x[0, 1], y[0] = 0.0, 1.0, 1.0

    def total(b):
        return F.binary_cross_entropy_with_logits(x @ b, y, reduction="sum")

    native = compile_function(total, (normals(2),))
    assert_same(native(torch.tensor([1.0, 1e30])), total(torch.tensor([1.0, 100.0])))


def test_a_close_fit_does_not_cancel():
    x, slopes = normals(500, 2) + 1e4, torch.tensor([2.0, -1.0])
    y = x @ slopes + 1e-3 * normals(500, seed=1)

    def squares(b):
        return ((y - x @ b) ** 2).sum()

    assert float(compile_function(squares, (-slopes,))(slopes)) == pytest.approx(squares(slopes))


@pytest.mark.parametrize("rows", [20, 200])
@pytest.mark.parametrize("family", ["Bernoulli", "Binomial", "Geometric"])
@pytest.mark.parametrize("is_linear", [False, True])
def test_huge_logits_that_fit_hide_no_misfit(rows, family, is_linear):
    is_first = (torch.arange(rows) < rows // 2).double()
    y = (1 - is_first) * (torch.arange(rows) % 2)  # only the first group is fitted perfectly
    x = torch.stack([is_first * (1 if family == "Geometric" else -1), 1 - is_first], 1)

    def log_likelihood(b):
        logits = x @ b if is_linear else x @ b * (x @ b.log()).abs().tanh()
        outcome = getattr(torch.distributions, family)(logits=logits, validate_args=False)
        return outcome.log_prob(y).sum()

    far = torch.tensor([1e60, 1e30], dtype=torch.float64)
    native = compile_function(log_likelihood, (2 * torch.ones_like(far),))
    assert float(native(far)) == pytest.approx(float(log_likelihood(far)))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("term", TERMS[:2])
def test_data_that_are_not_finite(bad, term):
    y = normals(50)
    y[7] = bad
    assert_agrees(lambda mean: term(y - mean, None).sum(), ())


@pytest.mark.parametrize("shape", [(70,), (20_001,), (19, 70)])
def test_sums_of_logarithms(shape):
    def function(x):
        pair = torch.stack([x, -x], -1)
        return (x * x).log().sum(), F.logsigmoid(x).sum(), pair.logsumexp(-1).sum()

    assert_agrees(function, shape)


@pytest.mark.parametrize("odd", [0.0, -1.0, math.inf, -math.inf, math.nan, 5e-324, 1.7e308])
def test_sums_of_logarithms_with_one_odd_term(odd):
    def function(x):
        return x.log().sum(), F.logsigmoid(x).sum(), F.logsigmoid(-x).sum()

    x = normals(203).exp()
    native = compile_function(function, (x,))
    x[-1] = odd
    assert_same(native(x), function(x))


@pytest.mark.parametrize("shape", [(203,), (19, 70)])
@pytest.mark.parametrize("odd", [0.3, 0.0, 1.0, -1.0, math.inf, math.nan])
def test_masked_sums_of_logarithms(shape, odd):
    mask = normals(*shape) > 0

    def function(x):
        return (
            torch.where(mask, -2 * x.log() + x, 1.0).sum(),
            torch.where(mask, x.log(), (-x).log1p()).sum(),
            torch.where(x > 0.2, F.logsigmoid(x) - x.log(), 0.0).sum(),
            (mask * x.log() - ~mask * (-x).log1p()).sum(),
            (2.0 * mask * x.log()).sum(),
        )

    for each in function, with_gradients(function):
        native = compile_function(each, (normals(*shape, seed=1).sigmoid(),))
        for place in mask.flatten().int().argmax(), mask.flatten().int().argmin():
            x = normals(*shape, seed=2).sigmoid()
            x.view(-1)[place] = odd
            assert_same(native(x), each(x))


@pytest.mark.parametrize("odd", [0.5, math.inf, math.nan])
@pytest.mark.parametrize("in_data", [False, True])
def test_a_short_product_with_data_ignores_the_lanes_past_its_end(odd, in_data):
    data, x = normals(21, 9), normals(21, seed=1).exp()
    (data if in_data else x)[0] = odd

    def function(x):
        return (1 / x) @ data, x @ data, (data * x[:9]).sum(1)  # 1 / x is infinite in the padding

    assert_same(compile_function(function, (normals(21),))(x), function(x))


def test_a_sum_of_tiny_log_probabilities_keeps_its_digits():
    x = normals(300) + 50
    total = compile_function(lambda x: F.logsigmoid(x).sum(), (x,))(x)
    assert float(total / F.logsigmoid(x).sum()) == pytest.approx(1, rel=1e-13)


def test_data_that_are_exact_in_single_precision():
    x = torch.cat([normals(9001, 3).float().double(), normals(9001, 2, seed=1)], 1)
    function, b = with_gradients(lambda b: (x @ b).tanh().sum()), normals(5)
    assert_same(compile_function(function, (-b,))(b), function(b), tolerance=1e-12)


@pytest.mark.parametrize("states, steps, batch", [(2, 70, ()), (3, 45, ()), (2, 4, (70,))])
@pytest.mark.parametrize("spread", [0.0, 300.0])
def test_the_forward_algorithm(states, steps, batch, spread):
    forbidden = torch.zeros(states, states)
    forbidden[0, 1] = -math.inf if spread else 0.0

    def forward(transition, emissions):
        state = emissions[0]
        for emission in emissions[1:] * spread:
            state = (state[..., None] + (transition + forbidden)).logsumexp(-2) + emission
        return state.logsumexp(-1).sum()

    assert_agrees(forward, (states, states), (steps, *batch, states))


@pytest.mark.parametrize("terms", [2, 3])
def test_the_gradient_of_logsumexp_with_impossible_terms(terms):
    function, x = with_gradients(lambda x: x.logsumexp(1)), normals(9, terms)
    native = compile_function(function, (x,))
    x[0, 0], x[1], x[2, 1] = -math.inf, -math.inf, math.nan
    assert_same(native(x), function(x))


@pytest.mark.parametrize("rows", [20, 200])
@pytest.mark.parametrize("link", [lambda x, b: b * x, lambda x, b: b * (x * b.log()).tanh()])
@pytest.mark.parametrize(
    "term",
    [
        lambda logits, y: y * logits - F.softplus(logits),
        lambda logits, y: -F.binary_cross_entropy_with_logits(logits, y, reduction="none"),
    ],
)
def test_huge_logits_that_are_products_cancel_exactly(rows, link, term):
    x = normals(rows)
    native = compile_function(lambda b: term(link(x, b), (x > 0).double()).sum(), (x[0].exp(),))
    assert [float(native(b)) for b in 1e20 * normals(5).exp()] == [0.0] * 5
