"""Metropolis-Hastings with any proposal."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..proposals import BaseProposal, CrankNicolson, Fitted, Mixture, RandomWalk, as_proposal
from ..target import SumsOut
from ..transitions import Metropolis, Transition
from .base import Kernel
from .plan import Plan


class MetropolisHastings(Kernel):
    """Metropolis-Hastings with any proposal q, for a posterior p.

    Each transition draws x' ~ q(· | x) and accepts it with probability
    min(1, p(x') q(x | x') / (p(x) q(x' | x))). It is ``Metropolis``, in
    ``transitions/metropolis.py``. It needs no gradient, though warm-up uses one if the model has
    it. ``Kernel`` describes the other arguments.

    Args:
        proposal: One from ``pyro_samplers.proposals``, a distribution, a dict of them or a guide.
            The default is a tuned mixture of ``Fitted``, ``CrankNicolson`` and ``RandomWalk``,
            and of any walks tailored to the model. If that proves slow, warm-up adds a sweep that
            updates a plate's independent elements all at once.
    """

    takes_discrete = picks_sites = sweeps_plates = True

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[..., Any] | None = None,
        *,
        proposal: Any = None,
        **common: Any,
    ) -> None:
        super().__init__(model, potential_fn, **common)
        self.proposal = _default() if proposal is None else as_proposal(proposal)
        self.moves_discrete = not self.proposal.continuous
        if proposal is None:  # a user's own may move marked sites, or read them
            self.sums_out = SumsOut.MARKED
        self.adds_moves = isinstance(self.proposal, Mixture) and self.proposal.tailored

    def transition(self, plan: Plan) -> Transition:
        return self.proposal.transition(plan.scope(partial(Metropolis, plan.density), _default()))


def _default() -> BaseProposal:
    return Mixture([Fitted(), CrankNicolson(), RandomWalk()], tailored=True)
