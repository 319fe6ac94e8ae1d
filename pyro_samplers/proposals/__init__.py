"""Proposals for ``MetropolisHastings`` and ``SIR``. Subclass ``Proposal`` to write your own."""

from .base import BaseProposal, Scope
from .combine import Blocks, Mixture, as_proposal
from .custom import Proposal
from .discrete import Enumerate, IntegerWalk
from .flow import Flow
from .guide import Guide
from .independent import Independent, Prior
from .learned import CrankNicolson, Fitted
from .random_walk import RandomWalk

__all__ = [
    "BaseProposal",
    "Blocks",
    "CrankNicolson",
    "Enumerate",
    "Fitted",
    "Flow",
    "Guide",
    "Independent",
    "IntegerWalk",
    "Mixture",
    "Prior",
    "Proposal",
    "RandomWalk",
    "Scope",
    "as_proposal",
]
