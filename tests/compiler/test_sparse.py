"""Products and solves with sparse matrices, against torch."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.sparse import csc_array

from pyro_samplers.compiler import (
    NotCompilable,
    compile_function,
    multiply_sparse_triangular,
    repeat,
    solve_sparse_triangular,
)
from pyro_samplers.compiler.operators import products

from .agreement import assert_same, normals, with_gradients

FOUR = [
    partial(function, transpose=transpose)
    for function in (multiply_sparse_triangular, solve_sparse_triangular)
    for transpose in (False, True)
]


def all_four(*args):
    return tuple(function(*args) for function in FOUR)


def problem(size, seed):
    """The arguments, padded with entries that must not be read, and the four dense results."""
    rng = np.random.default_rng(seed)
    dense = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.2), -1)
    dense += np.diag(1 + rng.random(size))
    sparse, x = csc_array(dense), normals(size, seed=seed)
    padding = (0, size * size + 2 - sparse.nnz)
    indices = np.pad(sparse.indices, padding, constant_values=-7)
    values = np.pad(sparse.data, padding, constant_values=math.nan)
    lower = torch.tensor(dense)
    expected = lower @ x, lower.T @ x, torch.linalg.solve(lower, x), torch.linalg.solve(lower.T, x)
    return (*map(torch.tensor, (sparse.indptr, indices, values)), x), expected


@pytest.mark.parametrize("size", [0, 1, 3, 30])
def test_one_code_serves_any_pattern(size):
    args, expected = problem(size, 1)
    assert_same(all_four(*args), expected)
    assert_same(compile_function(all_four, problem(size, 0)[0])(*args), expected)


def test_they_run_in_a_loop_and_with_a_matrix_that_is_data():
    (*matrix, x), _ = problem(12, 0)

    def thrice(x):
        return repeat(3, lambda x: FOUR[3](*matrix, FOUR[0](*matrix, x)), x)

    assert_same(compile_function(thrice, (x + 1,))(x), thrice(x))


def test_vmap_takes_a_matrix_for_each_vector_or_one_for_all():
    problems, expected = zip(problem(9, 0), problem(9, 1), strict=True)
    stacked = [torch.stack(parts) for parts in zip(*problems, strict=True)]
    assert_same(
        torch.vmap(all_four)(*stacked), tuple(map(torch.stack, zip(*expected, strict=True)))
    )
    *matrix, x = problems[0]
    both = torch.vmap(partial(all_four, *matrix))(torch.stack([x, 2 * x]))
    assert_same(both, tuple(torch.stack([y, 2 * y]) for y in expected[0]))


@pytest.mark.parametrize("function", FOUR)
def test_a_damaged_pattern_raises(function):
    args, _ = problem(12, 0)
    args = (args[0].long(), args[1].long(), *args[2:])
    native, second = compile_function(function, args), int(args[0][1])
    assert second > 1
    for part, place in (0, 0), (0, 5), (0, 12), (1, 0), (1, 1), (1, second):
        for bad in (-1, 2**62, -(2**62), 1000, *[0] * (place > 0)):
            damaged = [arg.clone() for arg in args]
            damaged[part][place] = bad
            for call in (function, native):
                with pytest.raises(IndexError):
                    call(*damaged)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 0.0])
def test_what_is_not_finite_propagates(bad):
    args, _ = problem(12, 0)
    native = compile_function(all_four, args)
    args[2][0] = bad
    for actual, expected in zip(native(*args), all_four(*args), strict=True):
        assert actual.isfinite().all() == expected.isfinite().all()


def test_shapes_that_do_not_fit_are_refused():
    (indptr, indices, values, x), _ = problem(5, 0)
    for args in (indptr[1:], indices, values, x), (indptr, indices[1:], values, x):
        with pytest.raises(ValueError, match="one entry more"):
            solve_sparse_triangular(*args)


def mostly_zeros(density):
    return normals(90, 70) * (normals(90, 70, seed=1).erf().abs() < density)


@pytest.mark.parametrize("density", [0.0, 0.0003, 0.01, 0.07])
def test_dense_data_that_are_mostly_zeros(density, monkeypatch):
    monkeypatch.delattr(products, "_gemm")
    matrix, x, y = mostly_zeros(density), normals(70), normals(90, seed=1)
    function = with_gradients(lambda x, y: ((matrix @ x).tanh(), (y @ matrix) ** 2))
    native = compile_function(function, (-x, -y))
    assert_same(native(x, y), function(x, y))
    for odd in math.nan, math.inf:
        x[3] = y[5] = odd
        assert native(x, y)[0].isnan().all()  # as in torch, in every row with a zero there
        assert not function(x, y)[1].isfinite().any() and native(x, y)[1].isnan().all()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize(
    "product, shape",
    [
        (lambda a, x: a @ x, (70,)),
        (lambda a, x: a @ x, (70, 3)),
        (lambda a, x: x @ a, (2, 90)),
        (lambda a, x: x @ a, (90,)),
        (torch.mv, (70,)),
        (torch.mm, (70, 20)),
        (torch.sparse.mm, (70, 1)),
    ],
)
def test_products_with_torchs_sparse_matrices(layout, product, shape):
    matrix, x = mostly_zeros(0.1).to_sparse(layout=layout), normals(*shape)
    function = with_gradients(lambda x: product(matrix, x).tanh())
    native = compile_function(function, (-x,))
    for odd in 0.5, math.inf, math.nan:
        x.view(-1)[3] = odd
        assert_same(native(x), function(x))


def test_a_sparse_matrix_that_varies_is_refused():
    def function(x):
        return torch.sparse_coo_tensor([[0, 1], [1, 0]], x, (2, 2), check_invariants=True) @ x

    with pytest.raises(NotCompilable):
        compile_function(function, (normals(2),))
