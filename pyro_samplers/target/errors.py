"""The error for a model that cannot be sampled, and a helper for its messages."""

from collections.abc import Iterable


class ModelError(ValueError):
    """The model cannot be sampled as written. The message says where, and what to change."""


def listed(names: Iterable[str], limit: int = 8) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest
