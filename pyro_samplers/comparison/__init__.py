"""Kernels side by side on one model."""

from .contest import compare
from .result import Comparison

__all__ = ["Comparison", "compare"]
