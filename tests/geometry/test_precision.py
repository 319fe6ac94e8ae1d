"""A Gaussian's precision, found from its gradient alone."""

import numpy as np
import pytest
import scipy

from pyro_samplers.geometry.hessian import Hessian
from pyro_samplers.geometry.precision import find_pattern, sparse_metric


def grid(side, ridge):
    """The precision of a field on a square grid, with its cells in a random order."""
    line = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side))
    matrix = scipy.sparse.kronsum(line.T @ line, line.T @ line)
    order = np.random.default_rng(0).permutation(side**2)
    return scipy.sparse.csr_array(matrix + ridge * scipy.sparse.eye_array(side**2))[order][:, order]


@pytest.mark.parametrize("side", [6, 30, 100])
def test_the_pattern_takes_few_probes(side):
    matrix, probes = grid(side, 0.1) / 4, []

    def times(vectors):
        probes.append(len(vectors))
        return (vectors[:, 0] @ matrix)[:, None]

    found = find_pattern(times, side**2, np.random.default_rng(1))
    missing = (matrix != 0) > found
    assert missing.nnz <= matrix.nnz // 1000 and found.nnz <= 2 * matrix.nnz
    assert sum(probes) < 3 * max(side + 3, 67)


@pytest.mark.parametrize("constraint", [0.0, 1e3], ids=["sparse", "soft sum to zero"])
def test_an_ill_conditioned_field_becomes_white(constraint):
    size, random = 400, np.random.default_rng(2)
    precision = grid(20, 0.003).toarray() + constraint / size
    x = random.multivariate_normal(np.zeros(size), np.linalg.inv(precision), 60)
    unit = precision.diagonal() ** -0.5
    scales = np.tile(unit, (8, 1))
    hessian = Hessian(lambda x: -x @ precision, x[:8], -x[:8] @ precision, scales, np.arange(size))
    factor = (
        unit[:, None] * sparse_metric(hessian, -x @ precision * unit, random).colour(np.eye(size)).T
    )
    assert np.linalg.cond(precision) > 2000
    assert np.linalg.cond(factor.T @ precision @ factor) < 16
