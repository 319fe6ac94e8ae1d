"""How each torch operator acts on symbolic arrays. Importing a module enters its rules."""

from . import (
    cholesky,
    cumulative,
    distances,
    indexing,
    layout,
    linalg,
    ordering,
    pointwise,
    products,
    random,
    reductions,
    softmax,
)
from .rules import RULES, Effects

__all__ = [
    "RULES",
    "Effects",
    "cholesky",
    "cumulative",
    "distances",
    "indexing",
    "layout",
    "linalg",
    "ordering",
    "pointwise",
    "products",
    "random",
    "reductions",
    "softmax",
]
