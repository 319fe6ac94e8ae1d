"""Turns an independent proposal into a source: draws, with a density that integrates to one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..chains.problem import Problem
from ..target import ModelTarget, listed
from ..target.prior import PriorTarget
from ..transitions import Cycle, FittedMove, ForeignMove, Switch
from ..transitions.flow import FlowMove
from ..transitions.sources import ChainedSource, ForeignSource, LearnedSource, MixedSource, Source
from .base import BaseProposal, Scope
from .combine import as_proposal
from .custom import IndependentDensity


def independent_proposal(given: Any, user: str) -> BaseProposal:
    proposal = as_proposal(given)
    if not proposal.independent:
        raise ValueError(
            f"{user} needs an independent proposal, and this {type(proposal).__name__} depends on "
            "the current point. Use it in MetropolisHastings."
        )
    return proposal


def source_of(
    proposal: BaseProposal,
    rest: BaseProposal,
    problem: Problem,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Source:
    """``rest`` is for sites that ``Blocks`` leaves out. Learned parts are yet to be fitted."""
    if proposal.continuous and problem.target.discrete:
        raise _cannot_draw_discrete(problem)
    sites = tuple(problem.target.unconstrained.shapes)
    scope = Scope(problem, sites, _unchanged, rest, args, kwargs)
    return _convert(proposal.transition(scope), scope)[0]


def _unchanged(move: Any) -> Any:
    return move


def _convert(part: Any, scope: Scope) -> tuple[Source, tuple[str, ...]]:
    """Also gives the sites that the source draws."""
    target = scope.problem.target
    if isinstance(part, FittedMove | FlowMove):
        columns, spans = set(part.block.columns), target.unconstrained.spans
        return LearnedSource(part), tuple(name for name in spans if spans[name].start in columns)
    if isinstance(part, ForeignMove) and isinstance(part.log_prob, IndependentDensity):
        sites, log_jacobian = part.log_prob.sites, None
        if part.own_scale and sites != scope.sites and isinstance(target, ModelTarget):
            examples = [(position,) for position in scope.problem.examples]
            log_jacobian = scope.problem.prepare(
                partial(PriorTarget(target).log_jacobian, sites), *examples
            )
        return ForeignSource(part, scope._replace(sites=sites).block, log_jacobian), sites
    if isinstance(part, Switch):
        sources, names = zip(*[_convert(inner, scope) for inner in part.parts], strict=True)
        return MixedSource(sources, part.weights), names[0]
    if isinstance(part, Cycle):
        return _chained([_convert(inner, scope) for inner in part.parts], scope)
    if isinstance(part, ForeignMove):
        raise ValueError(
            "Weights need the proposal's own density. Give it a log_prob that is normalised, and "
            "do not set symmetric."
        )
    raise _cannot_draw_discrete(scope.problem)


def _cannot_draw_discrete(problem: Problem) -> ValueError:
    return ValueError(
        f"The proposal cannot draw the discrete {listed(problem.target.discrete)}. Use Prior, or "
        "Blocks with Prior or a discrete distribution for them."
    )


def _chained(
    blocks: list[tuple[Source, tuple[str, ...]]], scope: Scope
) -> tuple[Source, tuple[str, ...]]:
    """In the model's order, so that a block sees its parents."""
    problem = scope.problem
    names = tuple(sorted(name for _, sites in blocks for name in sites))
    if twice := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Blocks names {listed(sorted(twice))} twice. Draw each site once.")
    if isinstance(problem.target, ModelTarget):
        order = PriorTarget(problem.target).order
        blocks = sorted(blocks, key=lambda block: min(map(order.index, block[1])))
        for source, sites in blocks:
            _check_separable(problem, source, sites, order[: max(map(order.index, sites))])
    block, sources = scope._replace(sites=names).block, tuple(source for source, _ in blocks)
    return ChainedSource(sources, block, problem.density), names


def _check_separable(
    problem: Problem, source: Source, sites: tuple[str, ...], earlier: list[str]
) -> None:
    """A block's density is unknown if drawing it shifts a site that lies between its own."""
    first, second = problem.examples
    moved = source.block.put(first, source.block.take(second))
    before, after = (
        problem.target.constrained.unpack(problem.density(x).values) for x in (first, moved)
    )
    shifted = [n for n in earlier if n not in sites and not torch.equal(before[n], after[n])]
    if shifted:
        raise ValueError(
            f"The model samples {listed(shifted)} between {listed(sites)}, with a support that "
            "depends on them. Put them all in one block, or each in its own."
        )
