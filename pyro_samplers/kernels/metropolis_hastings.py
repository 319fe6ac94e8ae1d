"""Metropolis-Hastings with any proposal."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..chains.state import ChainState
from ..proposals import BaseProposal, CrankNicolson, Fitted, Mixture, RandomWalk, Scope, as_proposal
from ..target import SumsOut
from ..transitions import Metropolis, Transition
from ..warmup.schedule import Schedule, WarmupConfig
from .base import Kernel
from .plan import Plan
from .plates import with_plate_sweep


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

    takes_discrete = picks_sites = True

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
        self.stretches = isinstance(self.proposal, Mixture) and self.proposal.tailored

    def transition(self, plan: Plan) -> Transition:
        return self.proposal.transition(metropolis_scope(plan))

    def warmup_schedule(self, plan: Plan, chain: ChainState, config: WarmupConfig) -> Schedule:
        schedule = super().warmup_schedule(plan, chain, config)
        return with_plate_sweep(schedule, config) if self.stretches else schedule


def metropolis_scope(plan: Plan) -> Scope:
    rule = partial(Metropolis, plan.density)
    return Scope(plan.compiled, plan.sites, rule, _default(), plan.args, plan.kwargs)


def _default() -> BaseProposal:
    return Mixture([Fitted(), CrankNicolson(), RandomWalk()], tailored=True)
