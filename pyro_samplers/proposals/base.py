"""The base classes of proposals. A proposal becomes a transition once it meets a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..chains.compiled_model import CompiledModel
from ..options import Configured
from ..transitions import Block, Move, Transition
from ..transitions.independent import IndependentMove, IndependentProposal


class Scope(NamedTuple):
    """The sites that a proposal is to move, and what it may need to know of the run."""

    compiled: CompiledModel
    sites: tuple[str, ...]  #: sorted
    rule: Callable[[Move], Transition]  #: a Metropolis test, or resampling
    default: BaseProposal  #: for sites that are given none
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def block(self) -> Block:
        return Block.of(self.compiled.target.unconstrained.spans, self.sites)

    @property
    def example(self) -> Tensor:
        """A position of these sites."""
        return self.block.take(self.compiled.examples[0])


class BaseProposal(ABC, Configured):
    """The base class of all proposals. To write your own, subclass ``Proposal``."""

    #: Whether it ignores the current values of the sites that it moves, as SIR requires.
    independent = False
    #: Whether it can move only continuous sites. Discrete ones then get moves of their own.
    continuous = False

    @abstractmethod
    def transition(self, scope: Scope) -> Transition:
        """Build the transition as it is before any tuning."""

    def as_distribution(self, scope: Scope) -> IndependentProposal:
        """Build an independent proposal's sampler and normalised density, before any fitting."""
        raise ValueError(
            "Weights need the proposal's own density. Give it a log_prob that is normalised, and "
            "do not set symmetric."
        )


class LearnedProposal(BaseProposal):
    """An independent proposal for continuous sites, which warm-up fits."""

    independent = continuous = True

    def transition(self, scope: Scope) -> Transition:
        return scope.rule(IndependentMove(self.as_distribution(scope)))
