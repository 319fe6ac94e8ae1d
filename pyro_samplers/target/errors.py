"""The errors of a model that cannot be sampled, or cannot be evaluated at one point."""

from collections.abc import Iterable

import numpy as np
import torch
from pyro.ops.integrator import _EXCEPTION_HANDLERS

#: What a model raises at a point where native code would give NaN. Both mean zero density.
FAILED_EVALUATION = (torch.linalg.LinAlgError, np.linalg.LinAlgError, ArithmeticError)  # type: ignore[attr-defined]


class ModelError(ValueError):
    """The error of a model that cannot be sampled as written.

    The message says where, and what to change.
    """


def raise_if_claimed(error: Exception) -> None:
    """Make a failed evaluation of what a handler of ``register_exception_handler`` claims."""
    if isinstance(error, (ModelError, *FAILED_EVALUATION)):
        return
    if any(claims(error) for claims in _EXCEPTION_HANDLERS.values()):
        raise ArithmeticError(repr(error)) from error


def listed(names: Iterable[str], limit: int = 8) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest
