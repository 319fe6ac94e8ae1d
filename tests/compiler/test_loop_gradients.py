"""A gradient through a loop is right or refused."""

import pytest
import torch
from torch.autograd import forward_ad

from pyro_samplers.compiler import NotCompilable, compile_function, repeat, scan, when

from .agreement import assert_agrees, assert_same, normals, with_gradients

FIXED = {
    "closure": lambda x: repeat(5, lambda c: 2 * c + x, torch.ones(3)),
    "carry": lambda x: repeat(torch.tensor(3), torch.sin, x),
    "no pass": lambda x: repeat(0, torch.ones_like, x) * x,
    "second pass": lambda x: repeat(3, lambda c: (c[1] * 2, c[0] + x), (x.detach(), x.detach()))[0],
    "nested": lambda x: repeat(2, lambda c: repeat(3, lambda d: d.tanh() * x, c), x),
    "exponential": lambda x: repeat(2, lambda c: torch.matrix_exp(c * x / 3), x.diag()),
}
VARYING = {
    "count": lambda x: repeat(x.argmax() + 1, torch.sin, x),
    "until": lambda x: repeat(9, lambda c: c * x, torch.ones(3), until=lambda c: c.sum() > 1),
    "when": lambda x: when(x[0] > 0, torch.exp, x),
    "when, constant": lambda x: when(x[0] > 0, torch.ones_like, x) * x,
    "rows": lambda x: scan(torch.tensor(2), 2, lambda c: (c + 1, c * x), torch.ones(3))[1] * x,
    "second pass": lambda x: repeat(
        x.argmax() + 2, lambda c: (c[1] * 2, c[0] + x), (x.detach(), x.detach())
    )[0],
}


@pytest.mark.parametrize("name", FIXED)
def test_a_fixed_count_has_torchs_gradient(name):
    assert_agrees(FIXED[name], (3,))


@pytest.mark.parametrize("name", VARYING)
def test_other_loops_refuse_a_gradient_only_if_it_is_taken(name):
    with pytest.raises(NotCompilable, match="gradient of a loop"):
        compile_function(with_gradients(VARYING[name]), (normals(3),))
    assert_agrees(lambda x: VARYING[name](x.requires_grad_()).detach(), (3,), gradients=False)


def test_a_gradient_inside_a_body_compiles():
    def descend(count, x):
        return repeat(count, lambda y: y - with_gradients(torch.cos)(y)[1], x)

    args = torch.tensor(4), normals(3, seed=1)
    assert_same(compile_function(descend, (torch.tensor(1), normals(3)))(*args), descend(*args))


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones(3)))).tangent


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("derivative", [tangent, lambda f, x: torch.func.jacrev(f)(x)])
def test_other_derivatives_are_refused(derivative):
    with pytest.raises(NotCompilable, match="loop"):
        compile_function(lambda x: derivative(VARYING["count"], x), (normals(3),))
