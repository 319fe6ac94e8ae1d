"""Users' options: which were given, and checks that return each, a number as a plain one."""

import inspect
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any


class Configured:
    """An object that remembers which of its options were given, and not left to their defaults."""

    _given: tuple[list[bool], list[str]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        made._given = [x is not None for x in args], [n for n in kwargs if kwargs[n] is not None]
        return made


def given_options(made: Configured) -> list[str]:
    by_position, by_name = made._given
    names = list(inspect.signature(type(made).__init__).parameters)[1:]
    return by_name + [name for name, given in zip(names, by_position, strict=False) if given]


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


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"{name} must be callable, not {value!r}.")
    return value


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {listed(choices)}, not {value!r}.")
    return value


def listed(names: Iterable[str], limit: int = 8) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def _between(name: str, value: Any, top: float, wanted: str) -> float:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < top:
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
    return float(value)


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value
