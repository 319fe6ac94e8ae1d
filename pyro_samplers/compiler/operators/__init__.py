"""How each torch operator acts on symbolic arrays. Importing a module enters its rules."""

from . import indexing, layout, linalg, pointwise, products, random, reductions
from .rules import RULES, Effects

__all__ = [
    "RULES",
    "Effects",
    "indexing",
    "layout",
    "linalg",
    "pointwise",
    "products",
    "random",
    "reductions",
]
