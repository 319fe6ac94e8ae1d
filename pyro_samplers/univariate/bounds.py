"""The interval on which a density lives."""

from __future__ import annotations

import math
from typing import Any


def checked_bounds(low: Any, high: Any) -> tuple[float, float]:
    """Check the ends of an interval and return them as floats. None stands for no bound."""
    try:
        bounds = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"low and high must be numbers, not {low!r} and {high!r}.") from None
    if not bounds[0] < bounds[1]:
        raise ValueError(f"low must be less than high, and they are {bounds[0]} and {bounds[1]}.")
    return bounds


def inner_point(low: float, high: float) -> float:
    if math.isfinite(low) and math.isfinite(high):
        return low / 2 + high / 2
    if math.isfinite(low):
        return max(low + max(1.0, 1e-6 * abs(low)), 0.0)
    return min(high - max(1.0, 1e-6 * abs(high)), 0.0) if math.isfinite(high) else 0.0
