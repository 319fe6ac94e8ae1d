"""The way from a user's independent proposal to draws with a normalised density."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..chains.compiled_model import CompiledModel
from ..transitions import Metropolis
from ..transitions.independent import IndependentProposal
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


def independent_of(
    proposal: BaseProposal,
    rest: BaseProposal,
    compiled: CompiledModel,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> IndependentProposal:
    """Build a proposal's distribution over all the sites. Learned parts are yet to be fitted.

    ``rest`` is for sites that ``Blocks`` leaves out.
    """
    sites, rule = tuple(compiled.target.unconstrained.shapes), partial(Metropolis, compiled.density)
    return distribution_of(proposal, Scope(compiled, sites, rule, rest, args, kwargs))
