"""Products, factorisations and solves, on each side of the sizes at which BLAS takes over."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import linalg

from pyro_samplers.compiler import compile_function

from .agreement import assert_agrees, examples, normals

SIDES = st.sampled_from([0, 1, 2, 5, 9, 70])
SQUARES = [(1, 1), (3, 3), (9, 9), (19, 19), (9, 2, 2), (2, 14, 14)]


def positive_definite(x):
    return x @ x.mT / x.shape[-1] + torch.eye(x.shape[-1])


@examples(25)
@given(SIDES, SIDES, SIDES, st.booleans(), st.booleans())
@example(70, 70, 1, True, False)
@example(1, 70, 70, False, True)
def test_matrix_products(rows, inner, columns, flip_left, flip_right):
    def product(a, b):
        return (a.T if flip_left else a) @ (b.T if flip_right else b)

    left, right = (rows, inner), (inner, columns)
    assert_agrees(product, left[:: -1 if flip_left else 1], right[:: -1 if flip_right else 1])


@pytest.mark.parametrize("rows, columns", [(3, 2), (70, 9), (9, 70), (90, 70)])
def test_products_with_data(rows, columns):
    data = normals(rows, columns)
    assert_agrees(lambda v, w: ((data @ v).tanh(), w @ data, v @ v), (columns,), (rows,))


@pytest.mark.parametrize("batch, side", [(1, 9), (3, 2), (9, 3), (2, 19)])
def test_batched_and_added_products(batch, side):
    def function(a, b):
        return (
            torch.baddbmm(a, a, b, beta=2, alpha=3),
            torch.addmm(a[0, 0], a[0], b[0], beta=0),
            torch.addmv(a[0, 0], a[0], b[0, 0], alpha=-1),
        )

    assert_agrees(function, (batch, side, side), (batch, side, side))


@pytest.mark.parametrize("shape", [(0, 2, 2), (1, 1), (3, 3), (9, 2, 2), (9, 9)])
def test_matrix_exponential(shape):
    assert_agrees(linalg.matrix_exp, shape)


def test_matrix_exponential_squares_as_often_as_each_matrix_needs():
    native = compile_function(linalg.matrix_exp, (normals(4, 2, 2),))
    times = torch.tensor([0.0, 1e-3, 40, 1e4], dtype=torch.float64)
    x = times[:, None, None] * times.new_tensor([[-2.0, 2.0], [0.0, -0.01]])
    torch.testing.assert_close(native(x), linalg.matrix_exp(x), rtol=1e-9, atol=0)
    assert native(x / 0).isnan().all()


@pytest.mark.parametrize("shape", [*SQUARES, (101, 101)])
def test_cholesky(shape):
    assert_agrees(lambda x: linalg.cholesky(positive_definite(x)), shape)


@pytest.mark.parametrize("side", [3, 19])
def test_other_forms_of_cholesky(side):
    def function(x):
        matrix = positive_definite(x)
        (slope,) = torch.autograd.grad(linalg.cholesky(matrix).sum(), x, create_graph=True)
        return linalg.cholesky(matrix, upper=True), linalg.cholesky_ex(matrix).L, slope

    assert_agrees(function, (side, side))


@pytest.mark.parametrize("side", [3, 9, 19])
def test_a_failed_cholesky_is_nan_and_says_where(side):
    native = compile_function(lambda x: tuple(linalg.cholesky_ex(x)), (torch.eye(side),))
    matrix = torch.eye(side)
    matrix[1, 1] = -1
    factor, status = native(matrix)
    assert factor.diagonal().isnan().all()
    assert status == linalg.cholesky_ex(matrix).info == 2


@examples(30)
@given(st.sampled_from(SQUARES), st.integers(1, 2), *[st.booleans()] * 4)
def test_triangular_solves(shape, columns, upper, left, unit, flip):
    def solve(a, b):
        a = a * 0.1 + torch.eye(shape[-1])
        options = {"upper": upper, "left": left, "unitriangular": unit}
        return linalg.solve_triangular(a.mT if flip else a, b if left else b.mT, **options)

    assert_agrees(solve, shape, (shape[-1], columns))


@pytest.mark.parametrize("shape", [(3, 3), (19, 19)])
def test_solves_with_a_cholesky_factor(shape):
    def function(x, b):
        factor = linalg.cholesky(positive_definite(x))
        return torch.cholesky_solve(b, factor), torch.cholesky_inverse(factor.mT, upper=True)

    assert_agrees(function, shape, (shape[-1], 2))


GENERAL = {
    "solve": lambda a, b: (linalg.solve(a, b), linalg.solve(a.mT, b[:, 0])),
    "solve from the right": lambda a, b: linalg.solve(a, b.mT, left=False),
    "inverse": lambda a, b: a.inverse() @ b,
    "det": lambda a, b: ((a / 3).det() * b.sum(), (a.mT / 3).det()),
    "slogdet": lambda a, b: (*linalg.slogdet(a + b.sum()), positive_definite(a).logdet()),
}


@pytest.mark.parametrize("name", GENERAL)
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (19, 19), (3, 5, 5)])
def test_general_matrices(name, shape):
    assert_agrees(GENERAL[name], shape, (shape[-1], 2))


def test_a_singular_matrix():
    native = compile_function(lambda a: (a.inverse(), *a.slogdet()), (torch.eye(3),))
    inverse, sign, logarithm = native(torch.ones(3, 3))
    assert inverse.isnan().all()
    assert (sign, logarithm) == (0, -torch.inf)
