"""A finished run as an ArviZ object."""

from .convert import to_arviz

__all__ = ["to_arviz"]
