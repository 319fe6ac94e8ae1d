"""A check that a user's function takes all its random numbers from torch."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..compiler.trace.rng import SameDraws
from ..target import as_tensor

REPLAYS = 64


def draws_only_from_torch(
    function: Callable[[], Mapping[str, Any]], same_draws: Callable[[], Any] = SameDraws
) -> bool:
    """Whether all of a function's random numbers are torch's.

    A recording or a batch would freeze a coin tossed in Python, and two tosses may agree.
    """
    before, outcomes = _foreign_generators(), set()
    for _ in range(REPLAYS):
        with same_draws():
            drawn = function().values()
        outcomes.add(b"".join(as_tensor(x).numpy(force=True).tobytes() for x in drawn))
    return len(outcomes) == 1 and _foreign_generators() == before


def _foreign_generators() -> object:
    _, key, *place = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), place
