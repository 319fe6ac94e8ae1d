"""Products and solves with a sparse unit-triangular matrix whose pattern is known only when run."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

_library = torch.library.Library("pyro_samplers", "FRAGMENT")
_library.define(
    "unit_triangular(Tensor rows, Tensor columns, Tensor values, Tensor used, Tensor x, "
    "bool transpose, bool solve) -> Tensor"
)


class UnitTriangular(NamedTuple):
    """A matrix L with ones on its diagonal, which is triangular in some order of the coordinates.

    Its other entries are listed in an order of elimination: no entry's row is the column of an
    earlier one. The fields are all tensors or all NumPy arrays, and ``x`` is of the same kind.
    """

    rows: Any
    columns: Any
    values: Any
    used: Any  #: one number; entries past so many are padding

    def multiply(self, x: Any, transpose: bool = False) -> Any:
        """L x, or Lᵀ x."""
        return self._apply(x, transpose, False)

    def solve(self, x: Any, transpose: bool = False) -> Any:
        """L⁻¹ x, or L⁻ᵀ x."""
        return self._apply(x, transpose, True)

    def entries(self) -> list[np.ndarray]:
        """The rows, columns and values without the padding, of a matrix in NumPy."""
        return [part[: self.used.item()] for part in self[:3]]

    def _apply(self, x: Any, transpose: bool, solve: bool) -> Any:
        if isinstance(x, Tensor):
            return torch.ops.pyro_samplers.unit_triangular(*self, x.detach(), transpose, solve)
        (rows, columns, values), size = self.entries(), x.shape[-1]
        firsts = np.full(size, len(columns))
        np.minimum.at(firsts, columns, np.arange(len(columns)))
        order = np.argsort(firsts, kind="stable")
        places, every = np.argsort(order), np.arange(size)
        where = np.r_[places[rows], every], np.r_[places[columns], every]
        lower = scipy.sparse.csc_array((np.r_[values, np.ones(size)], where), (size, size))
        if solve:
            solver = scipy.sparse.linalg.splu(lower, "NATURAL", 0)
            return solver.solve(x.take(order, -1).T, "NT"[transpose]).T.take(places, -1)
        return (x.take(order, -1) @ (lower if transpose else lower.T)).take(places, -1)


def _with_scipy(*args: Any) -> Tensor:
    *matrix, x, transpose, solve = args
    in_numpy = UnitTriangular(*[part.numpy(force=True) for part in matrix])
    return torch.from_numpy(in_numpy._apply(x.numpy(force=True), transpose, solve)).to(x)


def _in_turn(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
    """The rule for ``torch.vmap``."""
    batch = [
        [arg] * info.batch_size if axis is None else arg.unbind(axis)
        for arg, axis in zip(args, axes, strict=True)
    ]
    if all(axis is None or not arg.stride(axis) for arg, axis in zip(args[:4], axes, strict=False)):
        *shared, _, transpose, solve = [each[0] for each in batch]  # so one factorisation serves
        return _with_scipy(*shared, torch.stack(batch[4]), transpose, solve), 0
    return torch.stack(list(map(torch.ops.pyro_samplers.unit_triangular, *batch))), 0


_library.impl("unit_triangular", _with_scipy, "CompositeExplicitAutograd")
torch.library.register_vmap("pyro_samplers::unit_triangular", _in_turn, lib=_library)
