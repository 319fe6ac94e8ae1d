"""Proposals made of others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from .. import options
from ..chains.compiled_model import CompiledModel
from ..target import ModelTarget, listed
from ..target.prior import PriorTarget
from ..transitions import Composition, RandomScan, Transition
from ..transitions.independent import ChainedProposal, IndependentProposal, MixedProposal
from .base import BaseProposal, Scope
from .discrete import default_sweeps
from .guide import Guide
from .independent import Independent
from .reparameterised import tailored_moves


def as_proposal(given: Any) -> BaseProposal:
    """Turn a distribution, a dict of them or a guide into the proposal that draws from it."""
    if isinstance(given, BaseProposal):
        return given
    if isinstance(given, Distribution | Mapping):
        return Independent(given)
    if callable(given) and not isinstance(given, type):
        return Guide(given)
    raise ValueError(
        "proposal must be an instance of a class in pyro_samplers.proposals, a distribution, a "
        f"dict of distributions or a guide, not {given!r}."
    )


def independent_proposal(given: Any, user: str) -> BaseProposal:
    """The same for a sampler, named ``user``, that needs the proposal to be independent."""
    proposal = as_proposal(given)
    if not proposal.independent:
        raise ValueError(
            f"{user} needs an independent proposal, and this {type(proposal).__name__} depends on "
            "the current point. Use it in MetropolisHastings."
        )
    return proposal


def with_sweeps(proposal: BaseProposal, scope: Scope) -> Transition:
    """The proposal's transition, after sweeps of any discrete sites that it cannot move."""
    discrete = [name for name in scope.sites if name in scope.compiled.target.discrete]
    if not (discrete and proposal.continuous):
        return proposal.transition(scope)
    sweeps = default_sweeps(scope.compiled, discrete)
    rest = scope._replace(sites=tuple(name for name in scope.sites if name not in discrete))
    return Composition((sweeps, proposal.transition(rest))) if rest.sites else sweeps


def distribution_of(proposal: BaseProposal, scope: Scope) -> IndependentProposal:
    """Build an independent proposal's distribution, which has to draw the discrete sites too."""
    discrete = [name for name in scope.sites if name in scope.compiled.target.discrete]
    if discrete and proposal.continuous:
        raise ValueError(
            f"The proposal cannot draw the discrete {listed(discrete)}. Use Prior, or "
            "Blocks with Prior or a discrete distribution for them."
        )
    return proposal.as_distribution(scope)


class Mixture(BaseProposal):
    """At each transition, pick one of the proposals at random and apply the kernel's rule to it.

    Args:
        proposals: A list of them.
        weights: By default warm-up favours those that move the chain furthest.
        tailored: Whether to add the walks that the model calls for: a non-centred one if a latent
            sets the scale of another, one around the circle for angles and, as the whole proposal
            of ``MetropolisHastings``, a stretch for heavy tails.
    """

    def __init__(
        self,
        proposals: Sequence[Any],
        weights: Sequence[float] | None = None,
        *,
        tailored: bool = False,
    ) -> None:
        if tailored and weights is not None:
            raise ValueError("With tailored, warm-up learns the weights. Leave them out.")
        if not isinstance(proposals, Sequence) or not proposals:
            raise ValueError(f"Mixture takes a list of proposals, not {proposals!r}.")
        self.proposals = [as_proposal(proposal) for proposal in proposals]
        if weights is not None and np.shape(weights) != (len(proposals),):
            raise ValueError(f"weights must have one entry for each of {len(proposals)} proposals.")
        self.weights = (
            None if weights is None else [options.positive("weights", w) for w in weights]
        )
        self.tailored = tailored
        self.independent = not tailored and all(part.independent for part in self.proposals)
        self.continuous = all(proposal.continuous for proposal in self.proposals)

    def transition(self, scope: Scope) -> Transition:
        parts = tuple(with_sweeps(proposal, scope) for proposal in self.proposals)
        if self.tailored:
            parts += tuple(tailored_moves(scope.compiled, scope.sites, scope.compiled.density))
        return RandomScan.of(parts, self.weights, scope.compiled.examples[0])

    def as_distribution(self, scope: Scope) -> MixedProposal:
        parts = tuple(distribution_of(proposal, scope) for proposal in self.proposals)
        weights = scope.example.new_tensor(self.weights or [1.0] * len(parts))
        return MixedProposal(parts, weights / weights.sum())


class Blocks(BaseProposal):
    """Move one block of sites after another, each by its own proposal and with its own test.

    Args:
        blocks: A proposal for each site name, or tuple of names.
        rest: The proposal for all other sites together. The default tunes itself.
    """

    def __init__(self, blocks: Mapping[Any, Any], rest: Any = None) -> None:
        if not isinstance(blocks, Mapping) or not blocks or () in blocks:
            raise ValueError(f"Blocks takes a dict from site names to proposals, not {blocks!r}.")
        self.blocks = [
            (
                tuple(sorted(set(sites))) if isinstance(sites, tuple) else (sites,),
                as_proposal(given),
            )
            for sites, given in blocks.items()
        ]
        self.rest = None if rest is None else as_proposal(rest)
        parts = [proposal for _, proposal in self.blocks] + [self.rest]
        self.independent = all(proposal.independent for proposal in parts if proposal)

    def transition(self, scope: Scope) -> Transition:
        return Composition(tuple(with_sweeps(*block) for block in self._assigned(scope)))

    def as_distribution(self, scope: Scope) -> ChainedProposal:
        compiled, assigned = scope.compiled, self._assigned(scope)
        names = [name for _, own in assigned for name in own.sites]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"Blocks names {listed(sorted(twice))} twice. Draw each site once.")
        blocks = [(distribution_of(part, own), own.sites) for part, own in assigned]
        if isinstance(compiled.target, ModelTarget):
            order = PriorTarget(compiled.target).order  # so that a block sees its parents
            blocks.sort(key=lambda block: min(map(order.index, block[1])))
            for part, sites in blocks:
                _check_separable(compiled, part, sites, order[: max(map(order.index, sites))])
        return ChainedProposal(tuple(part for part, _ in blocks), scope.block, compiled.density)

    def _assigned(self, scope: Scope) -> list[tuple[BaseProposal, Scope]]:
        """Pair each block's proposal with its sites, the rest included."""
        named = [name for sites, _ in self.blocks for name in sites]
        if unknown := [name for name in named if name not in scope.sites]:
            raise ValueError(
                f"Blocks names {listed(unknown)}. The latents are {listed(scope.sites)}."
            )
        for sites, proposal in self.blocks:
            discrete = [name for name in sites if name in scope.compiled.target.discrete]
            if discrete and proposal.continuous:
                raise ValueError(
                    f"{type(proposal).__name__} cannot move the discrete {listed(discrete)}. "
                    "Use IntegerWalk or Enumerate, or leave the site out of the blocks."
                )
        blocks = list(self.blocks)
        if others := tuple(name for name in scope.sites if name not in named):
            blocks.append((others, self.rest or scope.default))
        return [(part, scope._replace(sites=sites)) for sites, part in blocks]


def _check_separable(
    compiled: CompiledModel, part: IndependentProposal, sites: tuple[str, ...], earlier: list[str]
) -> None:
    """Refuse a block whose draw shifts a site between its own, as its density is then unknown."""
    first, second = compiled.examples
    moved = part.block.put(first, part.block.take(second))
    before, after = (
        compiled.target.constrained.unpack(compiled.density(x).values) for x in (first, moved)
    )
    shifted = [n for n in earlier if n not in sites and not torch.equal(before[n], after[n])]
    if shifted:
        raise ValueError(
            f"The model samples {listed(shifted)} between {listed(sites)}, with a support that "
            "depends on them. Put them all in one block, or each in its own."
        )
