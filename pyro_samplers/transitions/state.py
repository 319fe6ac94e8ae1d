"""What every transition takes and gives.

A transition is a ``NamedTuple``. Its tensors are its tuning and memory, and may change freely;
anything else in it is compiled in. Warm-up tunes it through the methods in ``hooks``.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor

from ..compiler import known, map_leaves

PyTree = TypeVar("PyTree")


def scalar(value: float) -> Tensor:
    """Make a float64 scalar tensor on the host, as transitions hold their numbers."""
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


ZERO, ONE, NEVER = scalar(0), scalar(1), scalar(math.inf)


class State(NamedTuple):
    """The target at one position.

    Attributes:
        position: All latents as one flat, unconstrained float64 vector.
        log_density: Its log density, with the Jacobian. It is finite or minus infinity.
        gradient: That of the log density. It is empty unless the kernel sets ``needs_gradient``.
        values: The position on the sites' own, constrained scale.
        log_jacobian: The part of the log density that comes of the map to ``values``.
    """

    position: Tensor
    log_density: Tensor
    gradient: Tensor
    values: Tensor
    log_jacobian: Tensor


class Density(Protocol):
    """A function from a flat, unconstrained float64 position to a ``State``."""

    def __call__(self, position: Tensor, /) -> State:
        """Evaluate the target."""


class Terms(Protocol):
    """A function from a position to a vector whose sum is the log density."""

    def __call__(self, position: Tensor, /) -> Tensor:
        """Evaluate the terms that the log density is the sum of."""


class Stats(NamedTuple):
    """The statistics of a transition, as float64 scalar tensors. Each is zero unless given.

    A draw reports the sums over its transitions, and the latest ``energy`` and ``depth``.

    Attributes:
        tests: The number of accept steps, usually ``ONE``.
        acceptance: The sum of their acceptance probabilities.
        evaluations: The number of calls of the density.
        divergences: The number of divergent trajectories.
        resamplings: The number of resamplings in SIR.
        weight_ess: The sum of their weights' effective sample sizes.
        energy: The Hamiltonian after a trajectory.
        depth: The depth of a tree of NUTS.
    """

    tests: Tensor = ZERO
    acceptance: Tensor = ZERO
    evaluations: Tensor = ZERO
    divergences: Tensor = ZERO
    resamplings: Tensor = ZERO
    weight_ess: Tensor = ZERO
    energy: Tensor = ZERO
    depth: Tensor = ZERO

    def plus(self, later: Stats) -> Stats:
        return Stats._make(
            a if b is ZERO else b if a is ZERO else combine(a, b)
            for a, b, combine in zip(self, later, _COMBINATIONS, strict=True)
        )


def _latest(earlier: Tensor, later: Tensor) -> Tensor:
    return torch.where(later == 0, earlier, later)


_COMBINATIONS = [_latest if name in ("energy", "depth") else operator.add for name in Stats._fields]


class Transition(Protocol):
    """One step of a Markov chain, with its tuning: a ``NamedTuple`` that has ``step``.

    Its tensors may change from step to step, and anything else in it is compiled in. If it has a
    method ``fitted(fit)``, warm-up calls that with a ``Fit`` and goes on with the transition that
    it returns.
    """

    def step(self, state: State) -> tuple[Any, State, Stats]:
        """Move once, and return the updated transition, the next state and the statistics."""


def advance(carry: tuple[Any, State, Stats]) -> tuple[Any, State, Stats]:
    """Take one step and add up its statistics, as the body of a loop."""
    transition, state, total = carry
    transition, state, stats = transition.step(state)
    return transition, state, total.plus(stats)


def acceptance_of(log_ratio: Tensor) -> Tensor:
    """Turn a log ratio into the acceptance probability min(1, ratio), or 0 if it is NaN."""
    return log_ratio.clamp(max=0).exp().nan_to_num(0.0)


def choose(probability: Tensor, this: PyTree, otherwise: PyTree) -> PyTree:
    """Return ``this`` with the given probability, and ``otherwise`` if not.

    Both are tensors or nested tuples of them, such as a ``State``.
    """
    return select(torch.rand_like(probability) < probability, this, otherwise)


def select(condition: Tensor, this: PyTree, otherwise: PyTree) -> PyTree:
    """Return ``this`` if the condition holds and ``otherwise`` if not, tensor by tensor."""
    if not condition.dim() and (holds := known(condition)) is not None:
        return this if holds else otherwise
    return map_leaves(lambda a, b: torch.where(condition, a, b), this, otherwise)


def parts_of(pytree: Any, kind: type[PyTree] | UnionType) -> Iterator[PyTree]:
    """The parts of a transition that are of one type."""
    if issubclass(type(pytree), kind):  # which, unlike isinstance, is cached for a protocol
        yield cast(PyTree, pytree)
    elif isinstance(pytree, tuple):
        for part in pytree:
            yield from parts_of(part, kind)


def map_parts(pytree: PyTree, kind: Any, change: Callable[[Any], Any]) -> PyTree:
    """The transition with each part of one type changed, innermost first."""
    if not isinstance(pytree, tuple):
        return pytree
    rebuilt: Any = tuple.__new__(type(pytree), [map_parts(part, kind, change) for part in pytree])
    return change(rebuilt) if issubclass(type(pytree), kind) else rebuilt
