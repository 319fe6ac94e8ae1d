"""Checks on users' options. Each returns the value as a plain Python number."""

import math
import numbers
from typing import Any


def positive(name: str, value: Any) -> float:
    return _between(name, value, math.inf, "a positive, finite number")


def probability(name: str, value: Any) -> float:
    return _between(name, value, 1, "a number between 0 and 1")


def finite(name: str, value: Any) -> float:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def count(name: str, value: Any, least: int = 1, otherwise: str = "") -> int:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(
            f"{name} must be an integer of at least {least}{otherwise}, not {value!r}."
        )
    return int(value)


def count_or_auto(name: str, value: Any, least: int = 1) -> int | None:
    """None stands for "auto"."""
    is_auto = isinstance(value, str) and value == "auto"
    return None if is_auto else count(name, value, least, ' or "auto"')


def _between(name: str, value: Any, top: float, wanted: str) -> float:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < top:
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
    return float(value)


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value
