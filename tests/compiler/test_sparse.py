"""Products and solves with sparse matrices, against torch."""

import math

import numpy as np
import pytest
import torch

from pyro_samplers.compiler import NotCompilable, UnitTriangular, compile_function, repeat
from pyro_samplers.compiler.operators import products

from .agreement import assert_same, normals, with_gradients


def all_four(matrix, x):
    return tuple(f(x, flip) for f in (matrix.multiply, matrix.solve) for flip in (False, True))


def problem(size, seed):
    """The arguments, padded with entries that must not be read, and the four dense results."""
    rng = np.random.default_rng(seed)
    lower = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.3), -1)
    (columns, rows), order, x = lower.T.nonzero(), rng.permutation(size), normals(size, seed=seed)
    entries, dense = (order[rows], order[columns], lower[rows, columns]), np.eye(size)
    dense[entries[:2]] = entries[2]
    padding = 0, size * size + 2 - len(rows)
    padded = [np.pad(part, padding, constant_values=-7) for part in entries]
    dense, matrix = torch.tensor(dense), UnitTriangular(*map(torch.tensor, [*padded, [len(rows)]]))
    return (matrix, x), (dense @ x, dense.T @ x, dense.inverse() @ x, dense.T.inverse() @ x)


@pytest.mark.parametrize("size", [1, 3, 30])
def test_one_code_serves_any_pattern(size):
    args, expected = problem(size, 1)
    assert_same(all_four(*args), expected)
    assert_same(compile_function(all_four, problem(size, 0)[0])(*args), expected)


def test_they_run_in_a_loop_and_with_a_matrix_that_is_data():
    (matrix, x), _ = problem(12, 0)

    def thrice(x):
        return repeat(3, lambda x: matrix.solve(matrix.multiply(x), transpose=True), x)

    assert_same(compile_function(thrice, (x + 1,))(x), thrice(x))


def test_vmap_takes_a_matrix_for_each_vector_or_one_for_all():
    problems, expected = zip(problem(9, 0), problem(9, 1), strict=True)
    matrices, vectors = zip(*problems, strict=True)
    stacked = UnitTriangular(*map(torch.stack, zip(*matrices, strict=True))), torch.stack(vectors)
    assert_same(
        torch.vmap(all_four)(*stacked), tuple(map(torch.stack, zip(*expected, strict=True)))
    )
    matrix, x = problems[0]
    both = torch.vmap(lambda x: all_four(matrix, x))(torch.stack([x, 2 * x]))
    assert_same(both, tuple(torch.stack([y, 2 * y]) for y in expected[0]))


@pytest.mark.parametrize("field", ["rows", "columns", "used"])
@pytest.mark.parametrize("bad", [-1, 2**62, -(2**62), 1000])
def test_native_code_reads_nothing_out_of_range(field, bad):
    (matrix, x), _ = problem(12, 0)
    native = compile_function(all_four, (matrix, x))
    getattr(matrix, field)[0] = bad
    with pytest.raises(IndexError):
        native(matrix, x)


def test_shapes_that_do_not_fit_are_refused():
    (matrix, x), _ = problem(5, 0)
    longer = matrix._replace(values=torch.cat([matrix.values, x]))
    with pytest.raises(NotCompilable, match="a row and a column for each value"):
        compile_function(all_four, (longer, x))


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
