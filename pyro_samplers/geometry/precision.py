"""Finds a sparse precision matrix, with a few dense directions, from products with the Hessian.

Nothing is known of the model but its gradient. The pattern is found from probes that grow in number
with the square root of the dimension, and the values from one probe for each colour of a graph
(Curtis, Powell and Reid, IMA J. Appl. Math. 13, 1974).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sparse
from scipy.sparse.linalg import spilu, splu

from .hessian import Hessian, lanczos
from .metric import RANKS, Dense, Sparse

_LEAST_BUCKETS, _MOST_PROBED_ALONE = 64, 640
_WEAKEST_ENTRY, _ABOVE_NOISE = 0.02, 6.0  # beside a diagonal of about 1, and beside a row's median
_MOST_NEIGHBOURS = 30
_MOST_DENSE_TERMS = 4
_MOST_FILL, _DROP_TOLERANCES, _TOLERATED_CONDITION = 10.0, (0.03, 0.003, 0.0001), 2.5
_LEAST_STRETCH = 2.0

Operator = Callable[[np.ndarray], np.ndarray]


def dense_metric(hessian: Hessian, gradients: np.ndarray, random: np.random.Generator) -> Dense:
    """The inverse of the Hessian. ``gradients`` are those of many draws, in its coordinates."""
    matrix = hessian.times(np.eye(hessian.size))
    values, axes = np.linalg.eigh((matrix + matrix.T) / 2)
    return Dense.of(axes / np.sqrt(_positive(values, gradients @ axes)))


def sparse_metric(hessian: Hessian, gradients: np.ndarray, random: np.random.Generator) -> Sparse:
    """The same from a sparse factor, stretched along the directions in which that errs most."""
    factor, order = _sparse_factor(hessian, random)
    metric, solve = Sparse.of_cholesky(factor, order), splu(factor, "NATURAL", 0.0).solve
    places = np.argsort(order)

    def whitened(z: np.ndarray) -> np.ndarray:
        return solve(hessian.times(solve(z[order], "T")[places])[order])[places]

    white = metric.whiten_gradient(gradients)
    for steps in RANKS[1:]:
        values, axes = lanczos(whitened, random.normal(size=hessian.size), steps)
        stretch = _positive(values, white @ axes.T) ** -0.5
        strength = np.abs(np.log(stretch))
        needed = np.count_nonzero(strength > math.log(_LEAST_STRETCH))
        if needed < RANKS[0]:
            break
    kept = np.argsort(-strength)[: next(rank for rank in RANKS if rank >= needed)]
    return metric._replace(directions=axes[kept], stretch=stretch[kept])


def _positive(curvatures: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """A curvature's mean is that of the squared gradient, but over a few points may be negative."""
    return np.maximum(curvatures, np.square(gradients).mean(0) / 2)


def _sparse_factor(hessian: Hessian, random: np.random.Generator) -> tuple[Any, np.ndarray]:
    """A sparse lower-triangular L and an order of the coordinates, in which L Lᵀ ≈ the Hessian."""
    at_one = hessian.at_first()
    # A term such as a soft sum-to-zero constraint would otherwise show in every entry.
    values, vectors = lanczos(at_one.times, random.normal(size=hessian.size), 12)
    gaps = np.flatnonzero(values[-_MOST_DENSE_TERMS:] > 2 * values[-_MOST_DENSE_TERMS - 1 : -1])
    dense = vectors[len(values) - _MOST_DENSE_TERMS + gaps[0] :] if len(gaps) else vectors[:0]

    def deflated(hessian: Hessian) -> Operator:
        if not len(dense):
            return hessian.each
        images = hessian.each(dense[:, None]).swapaxes(0, 1)
        duals = np.linalg.solve(images @ dense.T, images)

        def each(vectors: np.ndarray) -> np.ndarray:
            through = vectors.swapaxes(0, 1) @ duals.swapaxes(1, 2) @ images
            return hessian.each(vectors) - through.swapaxes(0, 1)

        return each

    pattern = find_pattern(deflated(at_one), hessian.size, random)
    matrix = _entries(deflated(hessian), pattern, len(hessian.positions), random)
    return _factorised(matrix, random)


def find_pattern(times: Operator, size: int, random: np.random.Generator) -> Any:
    """The strong entries of a symmetric matrix whose diagonal is about 1."""
    found = (
        _buckets(times, size, size, random)
        if size <= _MOST_PROBED_ALONE
        else _decoded(times, size, random)
    )
    # Two entries may cancel in a probe, so one row's word is taken, unless it is too full to trust.
    trusted = sparse.diags_array(found.sum(1) <= _MOST_NEIGHBOURS // 2, dtype=bool) @ found
    found = found * found.T + trusted + trusted.T
    kept = sparse.diags_array(found.sum(1) <= 2 * _MOST_NEIGHBOURS, dtype=bool)
    return (kept @ found @ kept + sparse.eye_array(size, dtype=bool)).tocsr()


def _decoded(times: Operator, size: int, random: np.random.Generator) -> Any:
    """The strong entries, from probes of all the columns that are equal modulo p.

    Three moduli in a row are coprime if the first is odd. Two name a column, by the Chinese
    remainder theorem, and the third confirms it.
    """
    modulus = max(math.isqrt(size) + 1, _LEAST_BUCKETS) | 1
    first, second, third = (_buckets(times, size, p, random) for p in range(modulus, modulus + 3))
    rows, by_first = first.nonzero()
    pairs = second[rows].tocoo()
    rows, by_first = rows[pairs.row], by_first[pairs.row]
    columns = by_first + modulus * ((by_first - pairs.col) % (modulus + 1))
    is_found = (columns < size) & (third[rows, columns % (modulus + 2)] != 0)
    return sparse.csr_array((is_found, (rows, columns % size)), (size, size))


def _buckets(times: Operator, size: int, modulus: int, random: np.random.Generator) -> Any:
    """For each row, whether the columns of each residue hold a strong entry."""
    residues, weights = np.arange(size) % modulus, random.uniform(1, 2, size)
    weights *= random.choice([-2 / 3, 2 / 3], size)
    responses = np.empty((size, modulus), np.float32)
    for some in np.array_split(np.arange(modulus), math.ceil(modulus / 32)):
        responses[:, some] = np.abs(times(weights * (residues == some[:, None, None]))[:, 0].T)
    noise = np.partition(responses, modulus // 2)[:, modulus // 2, None]
    is_strong = responses > np.maximum(_ABOVE_NOISE * noise, _WEAKEST_ENTRY)
    return sparse.csr_array(is_strong & (is_strong.sum(1, keepdims=True) <= _MOST_NEIGHBOURS))


def _colours(pattern: Any) -> np.ndarray:
    """A greedy colouring in which no row has two columns of one colour."""
    taken, colours = [0] * pattern.shape[0], []  # for each row, as bits
    starts, indices = pattern.indptr.tolist(), pattern.indices.tolist()
    for column in range(len(taken)):
        rows, used = indices[starts[column] : starts[column + 1]], 0
        for row in rows:
            used |= taken[row]
        free = ~used & (used + 1)
        for row in rows:
            taken[row] |= free
        colours.append(free.bit_length() - 1)
    return np.array(colours)


def _entries(times: Operator, pattern: Any, points: int, random: np.random.Generator) -> Any:
    """Random signs at each point let the weak entries outside the pattern cancel."""
    size, (rows, columns) = pattern.shape[0], pattern.nonzero()
    colours, values = _colours(pattern), np.zeros(len(rows))
    copies = math.ceil(8 / (colours.max() + 1))
    colours = colours * copies + random.integers(copies, size=size)
    for colour in range(colours.max() + 1):
        signs = random.choice([-1.0, 1.0], (points, size)) * (colours == colour)
        chosen = colours[columns] == colour
        responses = times(signs[None])[0][:, rows[chosen]]
        values[chosen] = (responses * signs[:, columns[chosen]]).mean(0)
    matrix = sparse.csc_array((values, (rows, columns)), pattern.shape)
    return (matrix + matrix.T) / 2


def _factorised(matrix: Any, random: np.random.Generator) -> tuple[Any, np.ndarray]:
    """The sparsest incomplete Cholesky factor that leaves the matrix well conditioned."""
    matrix.setdiag(np.maximum(matrix.diagonal(), 0.1))
    for tolerance in _DROP_TOLERANCES:
        factor, order = _incomplete_cholesky(matrix, tolerance)
        solve, ordered = splu(factor, "NATURAL", 0.0).solve, matrix[order][:, order]
        start = random.normal(size=len(order))
        values, _ = lanczos(lambda z: solve(ordered @ solve(z, "T")), start, 12)  # noqa: B023
        if values[0] > values[-1] / _TOLERATED_CONDITION:
            break
    return factor, order


def _incomplete_cholesky(matrix: Any, tolerance: float) -> tuple[Any, np.ndarray]:
    """As much is added to the diagonal as it needs."""
    options = {"SymmetricMode": True, "Equil": False}
    for ridge in 1e-6 * 4.0 ** np.arange(16):
        shifted = (matrix + ridge * sparse.eye_array(matrix.shape[0])).tocsc()
        found = spilu(shifted, tolerance, _MOST_FILL, None, "MMD_AT_PLUS_A", 0.0, options=options)
        pivots = found.U.diagonal()
        if pivots.min() > 0:
            factor = sparse.csc_array(found.L) * np.sqrt(pivots)
            return sparse.csc_array(factor), np.argsort(found.perm_c)
    raise np.linalg.LinAlgError("The Hessian has no Cholesky factor.")
