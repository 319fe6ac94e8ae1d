"""What every transition takes and gives.

A transition is a ``NamedTuple``. Its tensors are its tuning and memory, and may change freely;
anything else in it is compiled in. Warm-up calls these methods, on whichever parts define them:

- ``fitted(fit)``, once the posterior has been explored;
- ``trained(positions, steps, random)``, after each round of draws for a flow to learn from;
- ``tuned(trace)``, after each round of the transition's own draws;
- ``frozen()``, at the end.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from types import UnionType
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor

from ..compiler import known, map_leaves

Nest = TypeVar("Nest")


def scalar(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


ZERO, ONE, NEVER = scalar(0), scalar(1), scalar(math.inf)


class State(NamedTuple):
    """The target at one position. The log density is finite or minus infinity."""

    position: Tensor
    log_density: Tensor
    gradient: Tensor  #: empty if the density has none
    values: Tensor  #: the position on the sites' own scale
    log_jacobian: Tensor


class Density(Protocol):
    def __call__(self, position: Tensor, /) -> State:
        """Evaluate the target."""


class Terms(Protocol):
    def __call__(self, position: Tensor, /) -> Tensor:
        """Evaluate the terms that the log density is the sum of."""


class Stats(NamedTuple):
    """What the transitions of one draw did. All but the last two are sums over them."""

    tests: Tensor = ZERO
    acceptance: Tensor = ZERO
    evaluations: Tensor = ZERO
    divergences: Tensor = ZERO
    resamplings: Tensor = ZERO
    weight_ess: Tensor = ZERO
    energy: Tensor = ZERO  #: the Hamiltonian after the last trajectory, or 0 if there was none
    depth: Tensor = ZERO  #: of the last tree of NUTS, likewise

    def plus(self, later: Stats) -> Stats:
        return Stats._make(
            a if b is ZERO else b if a is ZERO else combine(a, b)
            for a, b, combine in zip(self, later, _COMBINATIONS, strict=True)
        )


def _latest(earlier: Tensor, later: Tensor) -> Tensor:
    return torch.where(later == 0, earlier, later)


_COMBINATIONS = [_latest if name in ("energy", "depth") else operator.add for name in Stats._fields]


class Transition(Protocol):
    def step(self, state: State) -> tuple[Any, State, Stats]:
        """Move once. Returns the transition too, with its memory brought up to date."""


def advance(carry: tuple[Any, State, Stats]) -> tuple[Any, State, Stats]:
    """One step as the body of a loop."""
    transition, state, total = carry
    transition, state, stats = transition.step(state)
    return transition, state, total.plus(stats)


def acceptance_of(log_ratio: Tensor) -> Tensor:
    """min(1, ratio), and 0 for NaN."""
    return log_ratio.clamp(max=0).exp().nan_to_num(0.0)


def choose(probability: Tensor, this: Nest, otherwise: Nest) -> Nest:
    return select(torch.rand_like(probability) < probability, this, otherwise)


def select(condition: Tensor, this: Nest, otherwise: Nest) -> Nest:
    if not condition.dim() and (holds := known(condition)) is not None:
        return this if holds else otherwise
    return map_leaves(lambda a, b: torch.where(condition, a, b), this, otherwise)


def responds(nest: object, method: str) -> bool:
    """Whether any part has the method."""
    return isinstance(nest, tuple) and (
        hasattr(nest, method) or any(responds(part, method) for part in nest)
    )


def parts_of(nest: Any, kind: type[Nest] | UnionType) -> Iterator[Nest]:
    """The parts of a transition that are of one type."""
    if isinstance(nest, kind):
        yield cast(Nest, nest)
    elif isinstance(nest, tuple):
        for part in nest:
            yield from parts_of(part, kind)


def adapt(nest: Nest, method: str, *args: Any) -> Nest:
    """Replace each part that has the method with what the method returns, innermost first."""
    if not isinstance(nest, tuple):
        return nest
    inner = (nest.narrowed(*args),) if method == "fitted" and hasattr(nest, "narrowed") else args
    rebuilt: Any = tuple.__new__(type(nest), [adapt(part, method, *inner) for part in nest])
    return getattr(rebuilt, method)(*args) if hasattr(rebuilt, method) else rebuilt
