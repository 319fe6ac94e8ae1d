"""Independent proposals, whose densities over positions are normalised.

Importance weights and rejection bounds use them as they are. ``IndependentMove`` makes one the
proposal of a Metropolis test or of SIR.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..compiler import when
from ..geometry import Fit
from .compose import draw_index
from .moves import Block
from .state import ZERO, Density, State
from .student import Student, student_noise


class IndependentProposal(Protocol):
    """An independent proposal q for a block of coordinates, given the others in a state."""

    @property
    def block(self) -> Block:
        """The coordinates that it draws."""

    def sample(self, state: State, /) -> Tensor:
        """Draw a position. It is NaN if the draw is outside the support."""

    def log_prob(self, drawn: State, state: State, /) -> Tensor:
        """Evaluate the normalised log q at a point that ``sample(state)`` could give."""


class IndependentMove(NamedTuple):
    """The move that draws from an independent proposal: q(x' | x) = q(x').

    The proposal is given the ``reference``, or the current state if there is none.
    """

    proposal: IndependentProposal
    reference: State | None = None

    def propose(self, state: State) -> Tensor:
        return self.proposal.sample(self.reference or state)

    def log_density(self, proposed: State, current: State) -> Tensor:
        return self.proposal.log_prob(proposed, self.reference or current)

    def updated(self, acceptance: Tensor) -> IndependentMove:
        return self


class StudentProposal(NamedTuple):
    """A Student-t that warm-up fits to the posterior."""

    block: Block
    student: Student

    def sample(self, state: State) -> Tensor:
        noise = student_noise(self.student.centre, self.student.df)
        return self.block.put(state.position, self.student.colour(noise))

    def log_prob(self, drawn: State, state: State) -> Tensor:
        return self.student.log_prob(self.block.take(drawn.position))

    def fitted(self, fit: Fit) -> StudentProposal:
        return self._replace(student=self.student.matching(fit.restricted(self.block.columns)))


class CustomProposal(NamedTuple):
    """A user's independent proposal, on values if ``is_constrained`` and else on positions."""

    block: Block
    sites: tuple[str, ...]
    draw: Callable[[Tensor], Tensor]  #: gives a position, NaN if outside the support
    log_q: Callable[[Tensor, Tensor], Tensor]
    is_constrained: bool
    log_jacobian: Callable[[Tensor], Tensor] | None = None  #: to use in place of the state's

    def sample(self, state: State) -> Tensor:
        return self.draw(state.values if self.is_constrained else state.position)

    def log_prob(self, drawn: State, state: State) -> Tensor:
        if not self.is_constrained:
            return self.log_q(drawn.position, state.position)
        own = self.log_jacobian(drawn.position) if self.log_jacobian else drawn.log_jacobian
        return self.log_q(drawn.values, state.values) + own


class MixedProposal(NamedTuple):
    """The mixture q = Σ wᵢ qᵢ. The whole sum is its density, so one part covers another's gaps."""

    parts: tuple[IndependentProposal, ...]
    weights: Tensor

    @property
    def block(self) -> Block:
        return self.parts[0].block

    def sample(self, reference: State) -> Tensor:
        index = draw_index(self.weights, reference.log_density)
        position = reference.position
        for number, part in enumerate(self.parts):
            position = when(index == number, partial(_redraw, part, reference), position)
        return position

    def log_prob(self, drawn: State, reference: State) -> Tensor:
        terms = torch.stack([part.log_prob(drawn, reference) for part in self.parts])
        return (torch.where(terms.isnan(), -math.inf, terms) + self.weights.log()).logsumexp(0)


def _redraw(proposal: IndependentProposal, reference: State, position: Tensor) -> Tensor:
    return proposal.sample(reference)


class ChainedProposal(NamedTuple):
    """The product q₁(x₁) q₂(x₂ | x₁) ..., in which each block is drawn given those before it."""

    parts: tuple[IndependentProposal, ...]
    block: Block
    density: Density

    def sample(self, state: State) -> Tensor:
        for part in self.parts[:-1]:
            state = self.density(_with_block(part.block, part.sample(state), state))
        return _with_block(self.parts[-1].block, self.parts[-1].sample(state), state)

    def log_prob(self, drawn: State, state: State) -> Tensor:
        total = ZERO
        for part in self.parts[:-1]:
            reached = self.density(_with_block(part.block, drawn.position, state))
            total, state = total + part.log_prob(reached, state), reached
        return total + self.parts[-1].log_prob(drawn, state)


def _with_block(block: Block, position: Tensor, state: State) -> Tensor:
    """The state's position, with the block's coordinates taken from another."""
    return block.put(state.position, block.take(position))


class Weighted(NamedTuple):
    """A state and the logarithm of its importance weight."""

    state: State
    log_weight: Tensor


class Importance(NamedTuple):
    """A target p and a proposal q, which give each position the weight p / q."""

    density: Density
    proposal: IndependentProposal
    reference: State

    def at(self, position: Tensor) -> Weighted:
        """Weigh a position. The weight is infinite where only the proposal has no density."""
        state = self.density(position)
        log_weight = state.log_density - self.proposal.log_prob(state, self.reference)
        return Weighted(state, torch.where(log_weight.isnan(), -math.inf, log_weight))

    def draw(self) -> Weighted:
        state, log_weight = self.at(self.proposal.sample(self.reference))
        # Rounding may put a draw just outside the support that it came from.
        return Weighted(state, torch.where(log_weight < math.inf, log_weight, -math.inf))
