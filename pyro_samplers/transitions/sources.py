"""Independent proposals with normalised densities, as weights and bounds need them.

A source redraws its own coordinates of a reference state. Its density is over positions.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..compiler import when
from ..geometry import as_numpy
from .compose import draw_index
from .flow import FlowMove
from .moves import Block, FittedMove, ForeignMove
from .state import ZERO, Density, State, scalar
from .student import student_log_constant


class Source(Protocol):
    @property
    def block(self) -> Block:
        """The coordinates that it draws."""

    def draw(self, reference: State) -> Tensor:
        """A position, which is NaN if outside the support."""

    def log_density(self, drawn: State, reference: State) -> Tensor:
        """log q(drawn), for a state that differs from the reference only in the block."""


class LearnedSource(NamedTuple):
    """Call ``normalised`` once its move has been fitted."""

    move: FittedMove | FlowMove
    log_constant: Tensor = ZERO

    @property
    def block(self) -> Block:
        return self.move.block

    def draw(self, reference: State) -> Tensor:
        return self.move.propose(reference)

    def log_density(self, drawn: State, reference: State) -> Tensor:
        return self.move.log_density(drawn, reference) + self.log_constant

    def normalised(self) -> LearnedSource:
        student = self.move.student
        df, size = float(student.df), len(student.centre)
        log_constant = -as_numpy(student.metric).log_volume() - size * math.log(student.width)
        if isinstance(self.move, FittedMove):  # a flow's density lacks only the volume
            log_constant += student_log_constant(df, size)
        return self._replace(log_constant=scalar(log_constant))


class ForeignSource(NamedTuple):
    move: ForeignMove
    block: Block
    log_jacobian: Callable[[Tensor], Tensor] | None  # of the block, if the state's will not do

    def draw(self, reference: State) -> Tensor:
        return self.block.put(reference.position, self.block.take(self.move.propose(reference)))

    def log_density(self, drawn: State, reference: State) -> Tensor:
        if self.log_jacobian is not None:
            drawn = drawn._replace(log_jacobian=self.log_jacobian(drawn.position))
        return self.move.log_density(drawn, reference)


class MixedSource(NamedTuple):
    """q = Σ wᵢ qᵢ. The whole sum is the density, so that one part covers another's gaps."""

    parts: tuple[Source, ...]
    weights: Tensor

    @property
    def block(self) -> Block:
        return self.parts[0].block

    def draw(self, reference: State) -> Tensor:
        index = draw_index(self.weights, reference.log_density)
        position = reference.position
        for number, part in enumerate(self.parts):
            position = when(index == number, partial(_redraw, part, reference), position)
        return position

    def log_density(self, drawn: State, reference: State) -> Tensor:
        terms = torch.stack([part.log_density(drawn, reference) for part in self.parts])
        return (torch.where(terms.isnan(), -math.inf, terms) + self.weights.log()).logsumexp(0)


def _redraw(source: Source, reference: State, position: Tensor) -> Tensor:
    return source.draw(reference)


class ChainedSource(NamedTuple):
    """One block after another, each seeing those before it."""

    parts: tuple[Source, ...]
    block: Block
    density: Density

    def draw(self, reference: State) -> Tensor:
        for part in self.parts[:-1]:
            reference = self.density(part.draw(reference))
        return self.parts[-1].draw(reference)

    def log_density(self, drawn: State, reference: State) -> Tensor:
        total = ZERO
        for part in self.parts[:-1]:
            position = part.block.put(reference.position, part.block.take(drawn.position))
            reached = self.density(position)
            total, reference = total + part.log_density(reached, reference), reached
        return total + self.parts[-1].log_density(drawn, reference)


class SourceMove(NamedTuple):
    """A source as the proposal of a Metropolis test."""

    source: Source
    reference: State

    def propose(self, state: State) -> Tensor:
        return self.source.draw(self.reference)

    def log_density(self, proposed: State, current: State) -> Tensor:
        return self.source.log_density(proposed, self.reference)

    def updated(self, acceptance: Tensor) -> SourceMove:
        return self


class Weighted(NamedTuple):
    state: State
    log_weight: Tensor


class Importance(NamedTuple):
    """Weighs positions by target over proposal."""

    density: Density
    source: Source
    reference: State

    def at(self, position: Tensor) -> Weighted:
        """The weight is infinite where only the proposal has no density."""
        state = self.density(position)
        log_weight = state.log_density - self.source.log_density(state, self.reference)
        return Weighted(state, torch.where(log_weight.isnan(), -math.inf, log_weight))

    def draw(self) -> Weighted:
        state, log_weight = self.at(self.source.draw(self.reference))
        # Rounding may put a draw just outside the support that it came from.
        return Weighted(state, torch.where(log_weight < math.inf, log_weight, -math.inf))
