"""The models with their arguments, and the part of their draws that is scored."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.applied import data, dialects
from benchmarks.applied.families import MODELS
from benchmarks.reference.database import Arrays

MOST_ELEMENTS_SCORED = 150  # of each site


def build(name: str, library: str) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The model and its arguments, for "pyro" or "numpyro"."""
    b = dialects.get(library)
    args = [b.xp.asarray(x) if isinstance(x, np.ndarray) else x for x in data.arguments(name)]
    return partial(MODELS[name], b), tuple(args)


def scored(draws: Arrays) -> Arrays:
    """Evenly spaced elements of each site, through asinh so that heavy tails have moments."""
    result = {}
    for site, x in draws.items():
        x = x[..., 1:, :] if site.startswith("L_") else x  # a Cholesky factor's first row is fixed
        x = x.reshape(*x.shape[:2], -1)
        picks = np.unique(np.linspace(0, x.shape[-1] - 1, MOST_ELEMENTS_SCORED).astype(int))
        result[site] = np.arcsinh(x[..., picks])
    return result
