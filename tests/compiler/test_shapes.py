"""Reductions, layout operators, views and updates in place, over shapes of every kind."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from pyro_samplers.compiler import compile_function

from .agreement import assert_agrees, assert_same, examples, normals, shapes

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

REDUCTIONS = {
    "sum": lambda x, dim, keep: x.sum(dim, keep),
    "mean": lambda x, dim, keep: x.mean(dim, keep),
    "prod": lambda x, dim, keep: x.detach().prod(dim, keep),
    "var": lambda x, dim, keep: x.var(dim, correction=0, keepdim=keep),
    "std": lambda x, dim, keep: x.std(dim, keepdim=keep),
    "amax": lambda x, dim, keep: x.amax(dim, keep),
    "amin": lambda x, dim, keep: x.amin(dim, keep),
    "max": lambda x, dim, keep: tuple(x.max(dim, keep)),
    "min": lambda x, dim, keep: tuple(x.min(dim, keep)),
    "argmax": lambda x, dim, keep: (x.round().argmax(dim, keep), x.argmin(keepdim=keep)),
    "any and all": lambda x, dim, keep: ((x > 1).any(dim, keep), (x > -1).all(dim, keep)),
    "logsumexp": lambda x, dim, keep: x.logsumexp(dim, keep),
    "norm": lambda x, dim, keep: tuple(x.norm(p, dim, keep) for p in (0, 1, 2, 3, math.inf)),
    "softmax": lambda x, dim, keep: (x.softmax(dim), x.log_softmax(dim)),
    "cumsum": lambda x, dim, keep: x.cumsum(dim),
    "cumprod": lambda x, dim, keep: x.detach().cumprod(dim),
    "logcumsumexp": lambda x, dim, keep: x.detach().logcumsumexp(dim),
    "sort": lambda x, dim, keep: tuple(x[None].sort(dim=-1, stable=True, descending=keep)),
    "whole": lambda x, dim, keep: (x.sum(), x.max(), x.logsumexp(tuple(range(x.ndim)) or 0)),
}
LAYOUTS = {
    "cat": lambda x, dim: torch.cat([x, normals(*x.shape), x.narrow(dim, 0, 0), -x], dim),
    "stack": lambda x, dim: torch.stack([x, 2 * x], dim),
    "flip": lambda x, dim: x.flip(dim) * x,
    "pad": lambda x, dim: F.pad(x, (2, -min(x.shape[-1], 1)), value=1.5),
    "repeat": lambda x, dim: x.repeat(2, *[1] * (x.ndim - 1), 3),
    "slices": lambda x, dim: (x[1:] * x[:-1], x[..., 1::3].exp()),
    "reshape": lambda x, dim: x.transpose(0, dim).reshape(-1).cumsum(0),
    "expand": lambda x, dim: x.unsqueeze(dim).expand(3, *x.unsqueeze(dim).shape) * 2,
    "chunks": lambda x, dim: tuple(part * 2 for part in x.chunk(3, dim)),
    "triangles": lambda x, dim: (torch.atleast_2d(x).tril(-1), torch.atleast_2d(x).triu(2)),
    "diagonal": lambda x, dim: x[None].diagonal(-1, -2, -1) * 2,
    "diag_embed": lambda x, dim: x[..., :5].diag_embed(1, dim, dim - 1 if dim else 1),
    "zero and fill": lambda x, dim: x.clone().zero_() + x.clone().fill_(x.sum()),
}


@pytest.mark.parametrize("name", REDUCTIONS)
@examples(6)
@given(shapes(min_length=1), st.integers(0, 2), st.booleans())
@example((19, 9), 0, False)
@example((19, 2), 1, True)
def test_reductions(name, shape, dim, keep):
    assert_agrees(lambda x: REDUCTIONS[name](x, dim % max(len(shape), 1), keep), shape)


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "any and all", "logsumexp", "cumsum"])
@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_of_nothing(name, dim):
    assert_agrees(lambda x: REDUCTIONS[name](x, dim, False), (9, 0))


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("length", [2, 3, 11])
def test_reductions_of_nan_and_infinity(name, length):
    def function(x):
        return REDUCTIONS[name](x, 1, False)

    x = normals(6, length)
    native = compile_function(function, (x,))
    x[0, 1], x[1, 0], x[2, -1], x[3] = math.nan, math.inf, -math.inf, -math.inf
    x[4, 0], x[4, 1] = math.inf, -math.inf
    assert_same(native(x), function(x))


@pytest.mark.parametrize("name", LAYOUTS)
@examples(7)
@given(shapes(min_dims=1), st.integers(0, 2))
@example((9, 19), 1)
def test_layouts(name, shape, dim):
    assert_agrees(lambda x: LAYOUTS[name](x, dim % len(shape)), shape)


VIEWS = [
    lambda x: x,
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[..., :-1],
    lambda x: x.transpose(0, -1),
    lambda x: x[..., -1:],
    lambda x: x.diagonal(0, 0, -1) if x.ndim > 1 else x[:3],
]
UPDATES = [
    lambda view, x: view.mul_(x.sum().tanh()),
    lambda view, x: view.add_(normals(*view.shape)),
    lambda view, x: view.copy_(view.flip(0) * 0.5),
    lambda view, x: view.fill_(0.25),
    lambda view, x: view.zero_(),
    lambda view, x: view.add_(view.sum(0, True) * 0.1),
]
STEPS = [
    lambda x, y: x + y,
    lambda x, y: x * y.tanh(),
    lambda x, y: x - y.mean(0),
    lambda x, y: x / (y * y + 1).sum(-1, True),
    lambda x, y: x * y.sum().cos(),
    lambda x, y: x.flip(-1) - 2 * y,
    lambda x, y: torch.where(x > 0.1, y, x),
    lambda x, y: x.cumsum(0) * 0.1,
    lambda x, y: x.softmax(-1) + y,
    lambda x, y: torch.cat([x[1:], y[:1]]),
    lambda x, y: x.transpose(0, -1).reshape(x.shape),
    lambda x, y: x[torch.arange(len(x)) // 2],
    lambda x, y: x * normals(*x.shape) + normals(x.shape[-1]),
    lambda x, y: x + (y * y + 0.5).log().sum() * 0.01,
    lambda x, y: x - y.logsumexp(-1, True),
]
PICKS = st.integers(0, 20)


@examples(50)
@given(
    shapes(min_dims=1, min_length=2),
    st.sampled_from([torch.clone, torch.zeros_like, lambda x: normals(*x.shape)]),
    st.lists(st.tuples(*map(st.sampled_from, (VIEWS, VIEWS, UPDATES))), min_size=1, max_size=4),
)
def test_updates_in_place_through_views(shape, start, updates):
    def function(x):
        state, snapshots = start(x), []
        state[0] += x[-1]
        for outer, inner, update in updates:
            snapshots.append(state * 2)
            update(inner(outer(state)), x)
        return state, *snapshots

    assert_agrees(function, shape, gradients=False)


@examples(50)
@given(
    shapes(min_dims=1, min_length=1),
    st.lists(st.tuples(st.sampled_from(STEPS), PICKS), min_size=2, max_size=6),
)
def test_chains_of_operators(shape, steps):
    def function(*values):
        for step, pick in steps:
            values += (step(values[-1], values[pick % len(values)]),)
        return values[-1]

    assert_agrees(function, shape, shape)


def test_gradients_of_products():
    assert_agrees(lambda x: (x.prod(), x.prod(1), x.cumprod(1)), (3, 6))


def test_gradient_through_assignments():
    def function(x):
        state = torch.zeros(9, 3)
        for step in range(1, 9):
            state[step] = state[step - 1].clone() * x[step] + x[0]
        return state

    assert_agrees(function, (9, 3))
