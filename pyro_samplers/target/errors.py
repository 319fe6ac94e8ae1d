"""The errors of a model that cannot be sampled, or cannot be evaluated at one point."""

from collections.abc import Iterable

import numpy as np
import torch

#: What a model raises at a point where native code would give NaN. Both mean zero density.
FAILED_EVALUATION = (torch.linalg.LinAlgError, np.linalg.LinAlgError, ArithmeticError)  # type: ignore[attr-defined]


class ModelError(ValueError):
    """The error of a model that cannot be sampled as written.

    The message says where, and what to change.
    """


def listed(names: Iterable[str], limit: int = 8) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest
