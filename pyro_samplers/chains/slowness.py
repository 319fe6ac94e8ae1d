"""The warning of a model that spends its time in torch. The clock decides nothing else."""

from __future__ import annotations

import threading
import warnings
from collections import defaultdict

SLOW_SECONDS = 1.0

#: The first of these phrases that a reason has gives its remedy.
_REMEDIES = {
    "a fault of": "Please report it.",
    "branches": "Write the branch with torch.where, or solve an ODE with pyro_samplers.odeint.",
    "autograd.Function": "If torch can compute it, write it in torch's operators.",
    "no native version": "Apply it to the data before the run, or write it with other operators.",
    "random numbers": "Draw them with torch's own functions, and without a branch.",
    "varying value": "Keep it a tensor, as with torch.exp for math.exp and torch.stack for a list, "
    "or put that part into a torch.autograd.Function.",
    "": "The documentation of the compiler lists what to write instead.",
}


class SlowModelWarning(UserWarning):
    """A part of the model runs in torch, and takes long. The draws are right all the same."""


class Stopwatch:
    """Adds up the calls back to torch by their reasons, and warns once when they take long."""

    def __init__(self) -> None:
        self._seconds, self._calls = defaultdict[str, float](float), defaultdict[str, int](int)
        self._lock, self._has_warned = threading.Lock(), False

    def __call__(self, reason: str, seconds: float) -> None:
        if self._has_warned:
            return
        with self._lock:
            self._seconds[reason] += seconds
            self._calls[reason] += 1
            if self._has_warned or sum(self._seconds.values()) < SLOW_SECONDS:
                return
            self._has_warned, reason = True, max(self._seconds, key=self._seconds.__getitem__)
        seconds, calls = self._seconds[reason], self._calls[reason]
        remedy = next(remedy for phrase, remedy in _REMEDIES.items() if phrase in reason)
        each = f"{1e3 * seconds / calls:.3g} ms each"
        cost = f"So far {calls:,} calls of torch have taken {seconds:.1f} s, {each}."
        warnings.warn(f"This run is slow, as {reason}. {cost} {remedy}", SlowModelWarning, 1)
