"""A small function that calls into each C library, and the results that it must give."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

SEED = 0
_SIZE = 7  # too large to be unrolled
_LIBRARIES = "the C library", "scipy.special", "BLAS", "LAPACK", "numpy.random"


def example() -> Tensor:
    return torch.from_numpy(np.cos(np.arange(1.0, _SIZE**2 + 1) ** 2).reshape(_SIZE, _SIZE))


def calls(x: Tensor) -> tuple[Tensor, ...]:
    return *_deterministic(x), torch.randn_like(x[0, 0])


def fault(found: tuple[Tensor, ...]) -> str:
    """The first library from which native code got a wrong result, or nothing."""
    draw = np.random.Generator(np.random.SFC64(SEED)).standard_normal()
    expected = *map(float, _deterministic(example())), draw
    for library, value, wanted in zip(_LIBRARIES, map(float, found), expected, strict=True):
        if not math.isclose(value, wanted):
            return f"a call of {library} gave {value} for {wanted}"
    return ""


def _deterministic(x: Tensor) -> tuple[Tensor, ...]:
    sign, log_size = torch.linalg.slogdet(x[:4, :4])
    solved = torch.linalg.solve_triangular(x, x[:, 1:2] + 1, upper=False)
    return x[0, 0].exp(), x[0, 0].digamma(), solved[1, 0], sign * log_size
