"""Proposals as the mathematics sees them: from one unconstrained position to another."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..geometry import Fit, Metric, as_torch, identity_like
from .state import ZERO, State
from .step_size import StepSize
from .student import Student, chi_squared, student_noise


class Move(Protocol):
    """A proposal q(x' | x) over positions, which ``Metropolis`` accepts or rejects."""

    def propose(self, state: State) -> Tensor:
        """Draw a position."""

    def log_density(self, proposed: State, current: State) -> Tensor:
        """Evaluate log q(proposed | current), up to a term that is symmetric in the two."""

    def updated(self, acceptance: Tensor) -> Move:
        """Learn from the acceptance probability of the last proposal."""


@dataclass(frozen=True)
class Block:
    """The coordinates that a move changes, as increasing (start, stop) spans."""

    spans: tuple[tuple[int, int], ...]

    @staticmethod
    def of(spans: Mapping[str, slice], sites: Iterable[str]) -> Block:
        merged: list[tuple[int, int]] = []
        for span in sorted((spans[name] for name in sites), key=lambda span: span.start):
            start = merged.pop()[0] if merged and merged[-1][1] == span.start else span.start
            merged.append((start, span.stop))
        return Block(tuple(merged))

    @staticmethod
    def where(mask: np.ndarray) -> Block:
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
        return Block(tuple(zip(edges[::2], edges[1::2], strict=True)))

    @staticmethod
    def whole(size: int) -> Block:
        return Block(((0, size),))

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    @property
    def columns(self) -> np.ndarray:
        return np.concatenate([np.arange(*span) for span in self.spans])

    def take(self, position: Tensor) -> Tensor:
        if self.spans == ((0, len(position)),):
            return position
        return torch.cat([position[start:stop] for start, stop in self.spans])

    def put(self, position: Tensor, part: Tensor) -> Tensor:
        if len(part) == len(position):
            return part
        pieces, end = [], 0
        for (start, stop), piece in zip(
            self.spans, part.split([stop - start for start, stop in self.spans]), strict=True
        ):
            pieces += [position[end:start], piece]
            end = stop
        return torch.cat([*pieces, position[end:]])


class WalkMove(NamedTuple):
    """The random walk x' = x + ε A ξ, where ξ is Gaussian or, given ``df``, Student-t."""

    block: Block
    metric: Metric
    epsilon: StepSize
    df: Tensor | None
    learns: bool

    @staticmethod
    def learning(block: Block, position: Tensor, target: float | None = None) -> WalkMove:
        """Build a walk that seeks the ``target`` acceptance rate, by default a Gaussian's best."""
        x = block.take(position)
        epsilon = StepSize.seeking(2.38 / math.sqrt(len(x)), target or 0.234 + 0.206 / len(x))
        return WalkMove(block, identity_like(x), epsilon, None, learns=True)

    def propose(self, state: State) -> Tensor:
        x = self.block.take(state.position)
        noise = torch.randn_like(x) if self.df is None else student_noise(x, self.df)
        return self.block.put(state.position, x + self.epsilon.value * self.metric.colour(noise))

    def log_density(self, proposed: State, current: State) -> Tensor:
        return ZERO

    def updated(self, acceptance: Tensor) -> WalkMove:
        return self._replace(epsilon=self.epsilon.updated(acceptance)) if self.learns else self

    def fitted(self, fit: Fit) -> WalkMove:
        if not self.learns:
            return self
        metric = fit.restricted(self.block.columns).metric
        return self._replace(metric=as_torch(metric, self.metric[0].device))


class SubspaceMove(NamedTuple):
    """The random walk x' = x + ε Σₖ ξₖ vₖ along a few directions vₖ, for standard normal ξ."""

    block: Block
    directions: Tensor  # one in each row
    epsilon: StepSize

    def propose(self, state: State) -> Tensor:
        x = self.block.take(state.position)
        noise = torch.randn_like(x[: len(self.directions)])
        return self.block.put(state.position, x + (self.epsilon.value * noise) @ self.directions)

    def log_density(self, proposed: State, current: State) -> Tensor:
        return ZERO

    def updated(self, acceptance: Tensor) -> SubspaceMove:
        return self._replace(epsilon=self.epsilon.updated(acceptance))


class CrankNicolsonMove(NamedTuple):
    """The Crank-Nicolson move z' = √(1 - β²) z + β √s ξ, in a Student-t's white coordinates.

    It is reversible for that Student-t (Grumitt et al., arXiv:2407.07781).

    Here s is the Student-t's mixing variance, drawn given z. The test sees only how the target
    departs from the Student-t, so steps stay long in high dimension.
    """

    block: Block
    student: Student
    beta: StepSize

    def propose(self, state: State) -> Tensor:
        z, df = self.student.whiten(self.block.take(state.position)), self.student.df
        variance = (df + z.square().sum()) / chi_squared(df + len(z))
        beta = self.beta.value
        z = (1 - beta**2).sqrt() * z + beta * variance.sqrt() * torch.randn_like(z)
        return self.block.put(state.position, self.student.colour(z))

    def log_density(self, proposed: State, current: State) -> Tensor:
        return self.student.log_density(self.block.take(proposed.position))

    def updated(self, acceptance: Tensor) -> CrankNicolsonMove:
        return self._replace(beta=self.beta.updated(acceptance))

    def fitted(self, fit: Fit) -> CrankNicolsonMove:
        return self._replace(student=self.student.matching(fit.restricted(self.block.columns)))


class CustomMove(NamedTuple):
    """A user's proposal, on flat values if ``is_constrained`` and else on positions."""

    draw: Callable[[Tensor], Tensor]  # gives a position, NaN if outside the support
    log_prob: Callable[[Tensor, Tensor], Tensor] | None  # None if symmetric
    is_constrained: bool

    def propose(self, state: State) -> Tensor:
        return self.draw(self._point(state))

    def log_density(self, proposed: State, current: State) -> Tensor:
        log_jacobian = proposed.log_jacobian if self.is_constrained else ZERO
        if self.log_prob is None:
            return log_jacobian
        return self.log_prob(self._point(proposed), self._point(current)) + log_jacobian

    def updated(self, acceptance: Tensor) -> CustomMove:
        return self

    def _point(self, state: State) -> Tensor:
        return state.values if self.is_constrained else state.position
