"""Independent draws from a distribution on the line."""

from .adaptive_rejection import adaptive_rejection_sample
from .envelope import NotLogConcave

__all__ = ["NotLogConcave", "adaptive_rejection_sample"]
