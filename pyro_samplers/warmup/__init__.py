"""Warm-up, the same for every kernel. Each chain does it alone, so that R-hat means something.

1. ``scout`` reaches the bulk of the posterior and a rough preconditioner.
2. ``challenge`` moves the chain if a rival start finds a mode with far more mass.
3. ``refine`` fits the preconditioner to longer rounds.
4. ``settle`` tunes the kernel's own transition, and finds the thinning.
"""

from .schedule import Means, WarmUp
from .settle import MAX_THINNING

__all__ = ["MAX_THINNING", "Means", "WarmUp"]
