"""Independent draws from a distribution on the line."""

from .adaptive_rejection import adaptive_rejection_sample
from .envelope import NotLogConcave
from .inverse_cdf import InverseCDF

__all__ = ["InverseCDF", "NotLogConcave", "adaptive_rejection_sample"]
