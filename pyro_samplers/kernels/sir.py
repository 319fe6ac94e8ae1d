"""Iterated sampling-importance-resampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import options
from ..chains.state import ChainState
from ..proposals import CrankNicolson, Fitted, Mixture, RandomWalk
from ..proposals.combine import with_sweeps
from ..proposals.normalised import independent_proposal
from ..target import SumsOut
from ..transitions import Interleaved, Resampling, Stats, Transition, scalar
from ..warmup.schedule import Schedule, WarmupConfig
from .base import Kernel
from .metropolis_hastings import metropolis_scope
from .plan import Plan
from .plates import with_plate_sweep

_LEAST_WEIGHT_ESS = 1.1  # it is 1 if one point has all the weight


class SIR(Kernel):
    """Iterated sampling-importance-resampling, with an independent proposal q.

    Each transition draws candidates x₁, ..., xₙ ~ q, calls the current point x₀, and moves to xᵢ
    with probability wᵢ / (w₀ + ... + wₙ), where wᵢ = p(xᵢ) / q(xᵢ). It is ``Resampling``, in
    ``transitions/resampling.py``.

    It is exact for any number of candidates and needs no gradient. Local moves in between take over
    where the proposal is poor (Ex2MCMC, arXiv:2111.02702). The diagnostics hold "weight ESS", the
    effective number among the candidates and the current point. ``Kernel`` describes the other
    arguments.

    Args:
        proposal: An independent one from ``pyro_samplers.proposals``, a distribution, a dict of
            them or a guide. The default is ``Fitted``.
        num_candidates: New candidates for each resampling.
        local_moves: Tuned Metropolis moves after each resampling. With "auto" there are none after
            a proposal that you give, and more the poorer the fitted one proves.
    """

    takes_discrete = picks_sites = True

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[..., Any] | None = None,
        *,
        proposal: Any = None,
        num_candidates: int = 4,
        local_moves: int | str = "auto",
        **common: Any,
    ) -> None:
        super().__init__(model, potential_fn, **common)
        self.proposal = Fitted() if proposal is None else independent_proposal(proposal, "SIR")
        self.moves_discrete = not self.proposal.continuous
        if proposal is None:  # a user's own may move marked sites, or read them
            self.sums_out = SumsOut.MARKED
        self.num_candidates = options.count("num_candidates", num_candidates)
        self.local_moves = options.count_or_auto("local_moves", local_moves, least=0)
        if self.local_moves is None and proposal is not None:
            self.local_moves = 0
        self.stretches = self.local_moves != 0

    def transition(self, plan: Plan) -> Transition:
        scope = metropolis_scope(plan)
        rule = partial(Resampling, plan.density, candidates=scalar(self.num_candidates))
        resampling = self.proposal.transition(scope._replace(rule=rule, default=Fitted()))
        if self.local_moves == 0:
            return resampling
        local = with_sweeps(Mixture([CrankNicolson(), RandomWalk()], tailored=True), scope)
        moves = scalar(self.local_moves or 1)
        return Interleaved(resampling, local, moves, learns=self.local_moves is None)

    def warmup_schedule(self, plan: Plan, chain: ChainState, config: WarmupConfig) -> Schedule:
        schedule = super().warmup_schedule(plan, chain, config)
        return with_plate_sweep(schedule, config) if self.stretches else schedule

    def concerns(self, transitions: Sequence[Any], totals: Stats) -> list[str]:
        """Local moves that warm-up tuned take over from poor weights, so those need no warning."""
        if self.local_moves is None or totals.weight_ess >= _LEAST_WEIGHT_ESS * totals.resamplings:
            return []
        return [
            "The weights are degenerate: their ESS is "
            f"{totals.weight_ess / totals.resamplings:.2f} of {self.num_candidates + 1}. Use a "
            "proposal nearer the posterior, more num_candidates, or local_moves."
        ]
