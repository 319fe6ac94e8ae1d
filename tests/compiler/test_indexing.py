"""Indices that are data, and indices that vary."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_samplers.compiler import compile_function

from .agreement import assert_agrees, assert_same, examples, normals, with_gradients

LENGTHS = st.sampled_from([1, 3, 6, 8, 19])


def across(index, x):
    return index[:, None].expand(-1, x.shape[1])


# Each takes a square matrix and a vector of positions in it.
INDEXERS = {
    "vector": lambda x, i: x[0][i],
    "rows": lambda x, i: x[i],
    "columns": lambda x, i: x[:, i],
    "pairs": lambda x, i: x[i, i.flip(0)],
    "grid": lambda x, i: x[i[:, None], i],
    "apart": lambda x, i: torch.stack([x, -x], 1)[i, :, i],
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, across(i, x)),
    "index_add": lambda x, i: x.index_add(0, i, x[i].exp(), alpha=2),
    "scatter_add": lambda x, i: x.scatter_add(0, across(i, x), x[i].exp()),
    "scatter a number": lambda x, i: x.scatter(0, across(i, x), 2.0),
    "put": lambda x, i: x.index_put((i,), x[0].exp()),
    "accumulate": lambda x, i: x.index_put((i, i), x[0, i], accumulate=True),
}


# Each takes a cube and two 0-dimensional positions in it.
SCALAR_INDEXERS = {
    "one": lambda x, i, j: x[i],
    "two": lambda x, i, j: x[i, j],
    "in turn": lambda x, i, j: x[i][j],
    "apart": lambda x, i, j: x[i, :, j],
    "after an ellipsis": lambda x, i, j: x[..., i, j],
    "beside new axes": lambda x, i, j: x[None, i, None, 1:, j],
    "beside a number": lambda x, i, j: x[1, i, j],
    "beside a vector": lambda x, i, j: x[i, :, torch.stack([j, i])],
    "beside a mask": lambda x, i, j: x[torch.eye(len(x), dtype=torch.bool), j],
}


def positions(size, count, seed):
    return torch.tensor(np.random.default_rng(seed).integers(size, size=count))


@pytest.mark.parametrize("name", INDEXERS)
@examples(4)
@given(LENGTHS, LENGTHS | st.just(0))
def test_indices_that_are_data(name, size, count):
    assert_agrees(lambda x: INDEXERS[name](x, positions(size, count, 0)), (size, size))


@pytest.mark.parametrize("name", INDEXERS)
@pytest.mark.parametrize("size, count", [(3, 2), (6, 11)])
def test_indices_that_vary_and_may_be_out_of_range(name, size, count):
    function, x = with_gradients(INDEXERS[name]), normals(size, size)
    native = compile_function(function, (x, positions(size, count, 0)))
    for last in (10**15, size, size - 1, -1, -size, -size - 1, -(2**62), 0):
        index = positions(size, count, 1)
        index[-1] = last
        try:
            expected = function(x, index)
        except (IndexError, RuntimeError):
            with pytest.raises(IndexError):
                native(x, index)
        else:
            assert_same(native(x, index), expected)


@pytest.mark.parametrize("name", SCALAR_INDEXERS)
def test_scalar_indices_that_vary(name):
    if name == "beside a mask" and torch.arange(4).view(1, 2, 2)[torch.eye(1, 2) > 0, 1] != 1:
        pytest.skip("old releases of torch take a number after a mask for the wrong axis")
    function, x = with_gradients(SCALAR_INDEXERS[name]), normals(3, 3, 3)
    native = compile_function(function, (x, torch.tensor(0), torch.tensor(1)))
    for i, j in torch.tensor([[0, 1], [2, 0], [-1, -3]]):
        assert_same(native(x, i, j), function(x, i, j))
    with pytest.raises(IndexError):
        native(x, *torch.tensor([3, 3]))


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
@pytest.mark.parametrize("shape", [(3, 2), (9, 19)])
def test_masks_that_are_data(shape, dtype):
    mask = (normals(*shape) > 0).to(dtype)

    def function(x):
        changed = x.clone()
        changed[mask] = x[mask].exp()
        return x[mask], x[mask[:, 0]], x[:, mask[0]], changed

    assert_agrees(function, shape)


@pytest.mark.parametrize("shape", [(3,), (9, 19)])
def test_assigning_a_number_under_a_mask_that_varies(shape):
    def function(x):
        return x.index_put((x > 0,), torch.tensor(2.0))

    assert_agrees(function, shape)


def test_assigning_a_number_under_one_flag_that_varies():
    def function(x):
        copies = x.clone(), x.clone()
        copies[0][x.sum() > 0], copies[1][..., 0][x.sum() <= 0] = 2.0, 3.0
        return copies

    assert_agrees(function, (3,))
