"""Products and solves with a sparse lower-triangular matrix whose pattern is known only when run.

The matrix is in compressed sparse column form, as in SciPy: column ``j`` has the rows
``indices[indptr[j]:indptr[j + 1]]`` and those ``values``, and starts with its diagonal entry.
Entries past ``indptr[-1]`` are padding. Any other pattern raises ``IndexError``.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

_library = torch.library.Library("pyro_samplers", "FRAGMENT")
_library.define(
    "sparse_triangular(Tensor indptr, Tensor indices, Tensor values, Tensor x, "
    "bool transpose, bool solve) -> Tensor"
)


def multiply_sparse_triangular(
    indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, *, transpose: bool = False
) -> Tensor:
    """The product L x, or Lᵀ x, of a sparse lower-triangular matrix and a vector."""
    return _apply(indptr, indices, values, x, transpose, False)


def solve_sparse_triangular(
    indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, *, transpose: bool = False
) -> Tensor:
    """The solution L⁻¹ x, or L⁻ᵀ x, for a sparse lower-triangular matrix and a vector."""
    return _apply(indptr, indices, values, x, transpose, True)


def _apply(indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, *flags: bool) -> Tensor:
    if x.dim() != 1 or indptr.shape != (len(x) + 1,) or {indices.shape} != {(values.numel(),)}:
        raise ValueError(
            "A sparse triangular matrix needs a vector x, an indptr with one entry more, "
            "and as many indices as values."
        )
    return torch.ops.pyro_samplers.sparse_triangular(
        indptr, indices, values.detach().reshape(-1), x.detach(), *flags
    )


def _with_scipy(
    indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, transpose: bool, solve: bool
) -> Tensor:
    from scipy.sparse import csc_array, linalg  # slow to import, and few runs need it

    starts, rows = (part.long().numpy(force=True) for part in (indptr, indices))
    size, used = len(x), slice(starts[0], starts[-1])
    if not _is_triangular(starts, rows):
        raise IndexError("The pattern is not that of a lower-triangular matrix with its diagonal.")
    entries, vector = values.double().numpy(force=True)[used], x.double().numpy(force=True)
    starts, rows = (starts - starts[0]).astype(np.intc), rows[used].astype(np.intc)
    if not solve or not size:
        matrix = csc_array((entries, rows, starts), (size, size))
        return torch.from_numpy((matrix.T if transpose else matrix) @ vector).to(x)
    with np.errstate(all="ignore"):  # SciPy would raise where native code divides by zero
        inverse = 1 / entries[starts[:-1]]
        unit = csc_array((entries * inverse.repeat(np.diff(starts)), rows, starts), (size, size))
        matrix, vector = (unit.T, vector * inverse) if transpose else (unit, vector)
        result = linalg.spsolve_triangular(matrix, vector, not transpose, unit_diagonal=True)
        return torch.from_numpy(result if transpose else result * inverse).to(x)


def _is_triangular(starts: np.ndarray, rows: np.ndarray) -> bool:
    if starts.min() < 0 or starts.max() > len(rows) or (np.diff(starts) <= 0).any():
        return False
    columns, used = np.arange(len(starts) - 1), rows[starts[0] : starts[-1]]
    below = (used > columns.repeat(np.diff(starts))) & (used < len(columns))
    return (rows[starts[:-1]] == columns).all() and below.sum() == len(used) - len(columns)


def _in_turn(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
    """The rule for ``torch.vmap``."""
    batch = [
        [arg] * info.batch_size if axis is None else arg.unbind(axis)
        for arg, axis in zip(args, axes, strict=True)
    ]
    return torch.stack(list(map(torch.ops.pyro_samplers.sparse_triangular, *batch))), 0


_library.impl("sparse_triangular", _with_scipy, "CompositeExplicitAutograd")
torch.library.register_vmap("pyro_samplers::sparse_triangular", _in_turn, lib=_library)
