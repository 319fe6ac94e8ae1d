"""The way from a user's independent proposal to draws with a normalised density."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..chains.problem import Problem
from ..transitions import Metropolis
from ..transitions.sources import Source
from .base import BaseProposal, Scope
from .combine import as_proposal, distribution_of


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
    """Build a proposal's distribution over all the sites. Learned parts are yet to be fitted.

    ``rest`` is for sites that ``Blocks`` leaves out.
    """
    sites, rule = tuple(problem.target.unconstrained.shapes), partial(Metropolis, problem.density)
    return distribution_of(proposal, Scope(problem, sites, rule, rest, args, kwargs))
