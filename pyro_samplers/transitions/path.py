"""The densities q^(1-β) p^β that lead from a simple q to the posterior p, in SMC and tempering."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .independent import IndependentProposal
from .state import Density, PyTree, State, Terms, map_parts


class Start(Protocol):
    """The density q at which a path starts."""

    def __call__(self, state: State, /) -> State:
        """Evaluate q at a state of p."""


class PriorStart(NamedTuple):
    """The prior as the start of a path."""

    density: Density

    def __call__(self, state: State) -> State:
        return self.density(state.position)


class ProposalStart(NamedTuple):
    """An independent proposal as the start of a path. It has no gradient."""

    proposal: IndependentProposal
    reference: State

    def __call__(self, state: State) -> State:
        return state._replace(log_density=self.proposal.log_prob(state, self.reference))


class Path(NamedTuple):
    """The tempered density q^(1-β) p^β, which is zero wherever p or q is."""

    posterior: Density
    start: Start
    beta: Tensor
    #: Whether a state's ``values`` end with log p - log q, so that weighing costs no evaluation.
    keeps_ratio: bool = True

    def __call__(self, position: Tensor) -> State:
        return self.tempered(self.posterior(position))

    def tempered(self, end: State) -> State:
        """Turn a state of the posterior into one of this density."""
        start, beta = self.start(end), self.beta
        log_ratio = end.log_density - start.log_density
        possible = log_ratio.isfinite()
        log_density = beta * end.log_density + (1 - beta) * start.log_density
        state = end._replace(log_density=torch.where(possible, log_density, -math.inf))
        if len(end.gradient):
            state = state._replace(gradient=beta * end.gradient + (1 - beta) * start.gradient)
        if not self.keeps_ratio:
            return state
        log_ratio = torch.where(possible, log_ratio, -math.inf)
        return state._replace(values=torch.cat([end.values, log_ratio[None]]))


class PathTerms(NamedTuple):
    """The terms that the path's log density is a sum of, for sweeps over discrete sites."""

    posterior: Terms
    prior: Terms
    beta: Tensor

    def __call__(self, position: Tensor) -> Tensor:
        parts = self.beta * self.posterior(position), (1 - self.beta) * self.prior(position)
        return torch.cat(parts)


def at_beta(pytree: PyTree, beta: Tensor) -> PyTree:
    """Move each tempered density in a transition to another inverse temperature."""
    return map_parts(pytree, Path | PathTerms, lambda part: part._replace(beta=beta))
