"""The errors of a model that cannot be sampled, or cannot be evaluated at one point."""

import numpy as np
import torch

#: What a model raises at a point where native code would give NaN. Both mean zero density.
FAILED_EVALUATION = (torch.linalg.LinAlgError, np.linalg.LinAlgError, ArithmeticError)  # type: ignore[attr-defined]


class ModelError(ValueError):
    """The error of a model that cannot be sampled as written.

    The message says where, and what to change.
    """
