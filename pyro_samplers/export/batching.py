"""A function of one draw, applied to all: in vmap chunks if that is right, else one by one."""

import math
import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Named = dict[str, Tensor]

# Small enough that a chunk's intermediate results stay near the cache.
_ELEMENTS_PER_CHUNK = 1 << 21
_MOST_DRAWS_PER_CHUNK = 2048


def map_over_draws(
    function: Callable[[Named], Named], draws: Mapping[str, Tensor], elements_per_draw: int
) -> Named:
    """Stack ``function(draw)`` along the first dimension of ``draws``."""
    count = len(next(iter(draws.values())))
    chunk = min(_ELEMENTS_PER_CHUNK // max(elements_per_draw, 1), _MOST_DRAWS_PER_CHUNK)
    if chunk > 1:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about operators that vmap has to loop over
                results = _in_chunks(function, draws, count, chunk)
        except Exception:  # a branch, NumPy, a write in place; a real fault recurs in the loop
            pass
        else:
            checked = {0, count // 2, count - 1}
            if all(_agree(_select(results, row), function(_select(draws, row))) for row in checked):
                return results
    return _one_by_one(function, draws, count)


def _in_chunks(
    function: Callable[[Named], Named], draws: Mapping[str, Tensor], count: int, chunk: int
) -> Named:
    results: Named = {}
    for start in range(0, count, chunk):
        rows = slice(start, start + chunk)
        for name, value in torch.vmap(function)(_select(draws, rows)).items():
            if name not in results:
                results[name] = value.new_empty((count, *value.shape[1:]))
            results[name][rows] = value
    return results


def _one_by_one(
    function: Callable[[Named], Named], draws: Mapping[str, Tensor], count: int
) -> Named:
    results: Named = {}
    for row in range(count):
        for name, value in function(_select(draws, row)).items():
            if name not in results:
                # What a draw holds for a site that the model skipped there.
                absent = math.nan if value.is_floating_point() else 0
                results[name] = value.new_full((count, *value.shape), absent)
            results[name][row] = value
    return results


def _select(tensors: Mapping[str, Tensor], rows: int | slice) -> Named:
    return {name: value[rows] for name, value in tensors.items()}


def _agree(batched: Named, plain: Named) -> bool:
    return batched.keys() == plain.keys() and all(
        batched[name].shape == value.shape
        and torch.allclose(batched[name].double(), value.double(), 1e-3, 1e-4, equal_nan=True)
        for name, value in plain.items()
    )
