"""The methods by which warm-up tunes a transition, and the calls of each on all of its parts."""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable

import numpy as np

from ..geometry import Fit, as_torch
from .gibbs import WithinGibbs
from .state import PyTree, map_parts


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


def fitted(pytree: PyTree, fit: Fit) -> PyTree:
    """A part that moves one block is given the fit of that block alone."""
    if not isinstance(pytree, tuple):
        return pytree
    inner = (
        fit.restricted(pytree.conditional.block.columns) if isinstance(pytree, WithinGibbs) else fit
    )
    rebuilt: Any = tuple.__new__(type(pytree), [fitted(part, inner) for part in pytree])
    return rebuilt.fitted(fit) if issubclass(type(pytree), Fittable) else rebuilt


def trained(
    pytree: PyTree, positions: np.ndarray, steps: int, random: np.random.Generator
) -> PyTree:
    return map_parts(pytree, Trainable, lambda part: part.trained(positions, steps, random))


def tuned(pytree: PyTree, trace: Any) -> PyTree:
    return map_parts(pytree, Tunable, lambda part: part.tuned(trace))


def frozen(pytree: PyTree) -> PyTree:
    return map_parts(pytree, Freezable, lambda part: part.frozen())


def with_metric(part: Any, fit: Fit) -> Any:
    """A Hamiltonian transition with a fit's metric and step size, if it ``learns_metric``."""
    if not part.learns_metric:
        return part
    fit = fit.diagonal() if part.is_diagonal else fit
    epsilon = part.epsilon.restarted(fit.step, reversals=3)
    return part._replace(metric=as_torch(fit.metric, part.metric[0].device), epsilon=epsilon)
