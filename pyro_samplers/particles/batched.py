"""Draws for many particles at once, under ``vmap``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Beta, Dirichlet, Distribution, Independent
from torch.overrides import TorchFunctionMode

_FILLS = {"normal_", "uniform_", "exponential_", "cauchy_", "geometric_", "log_normal_"}


def sample_in_vmap(fn: Distribution, zero: Tensor) -> Tensor:
    """``fn.sample()``, different in each row. ``zero`` is batched."""
    while isinstance(fn, Independent):
        fn = fn.base_dist
    # Their samplers go through an autograd function, which vmap refuses.
    if type(fn).rsample is Dirichlet.rsample:
        return torch._sample_dirichlet(fn.concentration)  # type: ignore[attr-defined]
    if type(fn).rsample is Beta.rsample:
        return sample_in_vmap(fn._dirichlet, zero)[..., 0]  # type: ignore[attr-defined]
    if not type(fn).__module__.startswith(("torch.", "pyro.")):
        return fn.sample()
    with BatchedFills(zero):
        return fn.sample()


class BatchedFills(TorchFunctionMode):
    """Torch's samplers use the result of ``empty(shape).normal_()``, which must be a batch."""

    def __init__(self, zero: Tensor) -> None:
        super().__init__()
        self._zero = zero

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _FILLS:
            args = (args[0] + self._zero.to(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def stack_ragged(values: Sequence[Tensor | None]) -> Tensor:
    """Stack, with NaN where a value is absent or smaller than the largest."""
    present = [value for value in values if value is not None]
    if len(present) == len(values) and len({value.shape for value in present}) == 1:
        return torch.stack(present)
    dims = max(value.dim() for value in present)
    shapes = [(1,) * (dims - value.dim()) + value.shape for value in present]
    dtype = present[0].dtype if present[0].is_floating_point() else torch.float64
    shape = (len(values), *map(max, zip(*shapes, strict=True)))
    stacked = present[0].new_full(shape, math.nan, dtype=dtype)
    rows = (row for row, value in enumerate(values) if value is not None)
    for row, value, own in zip(rows, present, shapes, strict=True):
        stacked[row][tuple(slice(size) for size in own)] = value.reshape(own)
    return stacked
