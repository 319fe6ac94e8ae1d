"""Finds the random number generators that a function can reach, and tells which it draws from."""

from __future__ import annotations

import functools
import inspect
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from ...compiler.trace.rng import SameDraws
from ..layout import as_tensor

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_PLAIN = (torch.Tensor, np.ndarray, str, bytes, int, float, type(None))
_LIBRARIES = {"torch", "pyro", "numpy", "scipy", "pandas", *sys.stdlib_module_names}
# The search is part of every run's set-up, so it gives up on large collections of data.
_MOST_OBJECTS, _MOST_ITEMS = 2000, 64
REPLAYS = 64


def generators_near(root: Any) -> list[Any]:
    """The global generators, and those among the variables and attributes that ``root`` names."""
    seen = {id(generator): generator for generator in _global_generators()}
    pending = deque([root])
    while pending and len(seen) < _MOST_OBJECTS:
        holder = pending.popleft()
        if not issubclass(type(holder), _PLAIN) and id(holder) not in seen:
            seen[id(holder)] = holder
            pending.extend(_held_by(holder))
    return [each for each in seen.values() if issubclass(type(each), _GENERATORS)]


def _global_generators() -> tuple[Any, ...]:
    """Those of Python, NumPy and torch."""
    return random.random.__self__, np.random.mtrand._rand, torch.default_generator  # type: ignore[attr-defined]


def state_of(generator: Any) -> Any:
    """Something that compares equal until the generator next draws."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _frozen(generator.get_state(legacy=False))
    return _frozen(generator.bit_generator.state)


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return [_frozen(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _held_by(holder: Any) -> Iterable[Any]:
    kind = type(holder)
    if kind is FunctionType:
        return _named_by(holder)
    if kind is MethodType:
        return holder.__self__, holder.__func__
    if kind is BuiltinMethodType:
        return [holder.__self__]
    if issubclass(kind, functools.partial):
        return holder.func, holder.args, holder.keywords
    if issubclass(kind, dict | list | tuple):
        return itertools.islice(holder.values() if issubclass(kind, dict) else holder, _MOST_ITEMS)
    if issubclass(kind, ModuleType):
        return ()
    if issubclass(kind, type):
        return () if _is_library(holder.__module__) else [*vars(holder).values(), *holder.__bases__]
    attributes = inspect.getattr_static(holder, "__dict__", None) and vars(holder)
    return [kind, *(attributes or {}).values()]


def _named_by(function: FunctionType) -> list[Any]:
    found: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    if not _is_library(function.__globals__.get("__name__")):
        names = _names_in(function.__code__)
        found += [function.__globals__.get(name) for name in names]
        modules = [m for m in found if type(m) is ModuleType and not _is_library(m.__name__)]
        found += [vars(module).get(name) for module in modules for name in names]
    return found


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def draws_only_from_torch(
    function: Callable[[], Mapping[str, Any]], same_draws: Callable[[], Any] = SameDraws
) -> bool:
    """Whether all of a function's random numbers are torch's.

    A recording or a batch would freeze a coin tossed in Python, and two tosses may agree.
    """
    *foreign, _ = _global_generators()
    before, outcomes = list(map(state_of, foreign)), set()
    for _ in range(REPLAYS):
        with same_draws():
            drawn = function().values()
        outcomes.add(b"".join(as_tensor(x).numpy(force=True).tobytes() for x in drawn))
    return len(outcomes) == 1 and list(map(state_of, foreign)) == before
