"""Iterated sampling-importance-resampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import options
from ..proposals import CrankNicolson, Fitted, Mixture, RandomWalk
from ..proposals.combine import independent_proposal, with_sweeps
from ..target import SumsOut
from ..transitions import Interleaved, Metropolis, Resampling, Stats, Transition, scalar
from .base import Kernel
from .plan import Plan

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

    takes_discrete = picks_sites = sweeps_plates = True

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
        self.adds_moves = self.local_moves != 0

    def transition(self, plan: Plan) -> Transition:
        rule = partial(Resampling, plan.density, candidates=scalar(self.num_candidates))
        resampling = self.proposal.transition(plan.scope(rule, Fitted()))
        if self.local_moves == 0:
            return resampling
        walks = Mixture([CrankNicolson(), RandomWalk()], tailored=True)
        local = with_sweeps(walks, plan.scope(partial(Metropolis, plan.density), walks))
        moves = scalar(self.local_moves or 1)
        return Interleaved(resampling, local, moves, learns=self.local_moves is None)

    def concerns(self, transitions: Sequence[Any], totals: Stats) -> list[str]:
        """Warn of degenerate weights, unless local moves that warm-up tuned take over from them."""
        if self.local_moves is None or totals.weight_ess >= _LEAST_WEIGHT_ESS * totals.resamplings:
            return []
        return [
            "The weights are degenerate: their ESS is "
            f"{totals.weight_ess / totals.resamplings:.2f} of {self.num_candidates + 1}. Use a "
            "proposal nearer the posterior, more num_candidates, or local_moves."
        ]
