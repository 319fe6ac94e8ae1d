"""The methods by which warm-up tunes a transition, and the calls of each on all of its parts."""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable

import numpy as np

from ..geometry import Fit
from .state import Nest, map_parts, parts_of
from .within import Within


@runtime_checkable
class Fittable(Protocol):
    def fitted(self, fit: Fit) -> Any:
        """Take the estimate of the mass matrix."""


@runtime_checkable
class Trainable(Protocol):
    def trained(self, positions: np.ndarray, steps: int, random: np.random.Generator) -> Any:
        """Train a flow on a window of draws."""


@runtime_checkable
class Tunable(Protocol):
    def tuned(self, trace: Any) -> Any:
        """Learn from a window of the transition's own draws."""


@runtime_checkable
class Freezable(Protocol):
    def frozen(self) -> Any:
        """Stop adapting."""


def has_part(nest: Any, kind: Any) -> bool:
    return any(True for _ in parts_of(nest, kind))


def fitted(nest: Nest, fit: Fit) -> Nest:
    """A part that moves one block is given the fit of that block alone."""
    if not isinstance(nest, tuple):
        return nest
    inner = fit.restricted(nest.conditional.block.columns) if isinstance(nest, Within) else fit
    rebuilt: Any = tuple.__new__(type(nest), [fitted(part, inner) for part in nest])
    return rebuilt.fitted(fit) if issubclass(type(nest), Fittable) else rebuilt


def trained(nest: Nest, positions: np.ndarray, steps: int, random: np.random.Generator) -> Nest:
    return map_parts(nest, Trainable, lambda part: part.trained(positions, steps, random))


def tuned(nest: Nest, trace: Any) -> Nest:
    return map_parts(nest, Tunable, lambda part: part.tuned(trace))


def frozen(nest: Nest) -> Nest:
    return map_parts(nest, Freezable, lambda part: part.frozen())
