"""The one warning that a doubtful run gives."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

_LIBRARIES = {"pyro_samplers", "pyro", "torch", "contextlib"}


class SamplingWarning(UserWarning):
    """The draws may not represent the posterior."""


def warn(messages: Sequence[str]) -> None:
    """Give any messages as one warning, at the user's own line."""
    if not messages:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(" ".join(messages), SamplingWarning, stacklevel=level)
