"""How each torch operator acts on symbolic arrays. Importing a module enters its rules."""

from . import (
    cholesky,
    distances,
    indexing,
    layout,
    linalg,
    ordering,
    pointwise,
    products,
    random,
    reductions,
)
from .rules import RULES, Effects

__all__ = [
    "RULES",
    "Effects",
    "cholesky",
    "distances",
    "indexing",
    "layout",
    "linalg",
    "ordering",
    "pointwise",
    "products",
    "random",
    "reductions",
]
