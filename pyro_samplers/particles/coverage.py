"""Notices posterior mass that the particles never reached, which their weights cannot show."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..kernels import Plan
from ..kernels.weighing import Weighing
from ..warmup.search import ModeSearch
from .shape import fit_cloud
from .weights import ancestors

_PROBES = 400
_TOLERATED_FLOW = 0.003  # the share of steps that would be accepted into a gap
_LEAST_MODE_SHARE = 0.03
_LEAST_UNREACHED_SHARE = 0.02
_SEARCH_EFFORT = 100  # as in so many steps of warm-up


class Coverage:
    """Judges by draws from weighted ``positions``. Some weight must be positive."""

    def __init__(
        self, plan: Plan, weighing: Weighing, positions: Tensor, log_weights: Tensor
    ) -> None:
        self._plan, self._weighing = plan, weighing
        self._draws = positions[ancestors(log_weights, _PROBES, "multinomial")]
        self._heights = weighing.at(self._draws).state.log_density

    def gaps(self, too_heavy: float) -> list[str]:
        """Try steps from the draws, for log weights that the proposal would hardly produce."""
        draws, target = self._draws, self._plan.target
        nearby = draws + (draws.roll(1, 0) - draws.roll(2, 0)) / math.sqrt(draws.shape[1])
        flow = 0.0
        for ends in nearby, target.draw_dispersed(_PROBES):
            there, log_weights = self._weighing.at(
                torch.where(target.is_discrete, ends.round(), ends)
            )
            acceptance = (there.log_density - self._heights).clamp(max=0).exp()
            flow += float(acceptance[log_weights >= too_heavy].sum()) / _PROBES
        if flow <= _TOLERATED_FLOW:
            return []
        return [
            "The proposal has little or no density in a part of the posterior, so the estimates "
            "leave that part out. Widen the proposal, or mix it with Prior."
        ]

    def unreached(self, log_weights: Tensor) -> list[str]:
        """See how often the chain that the proposal was fitted to went where no particle did."""
        fit = self._weighing.fit
        if fit is None or self._plan.target.discrete:
            return []
        visited = self._weighing.at(self._draws.new_tensor(fit.positions)).log_weight
        share = float((visited > log_weights.max()).double().mean())
        # Under a tail that is light enough, that region holds about the heaviest particle's share.
        if share < _LEAST_UNREACHED_SHARE + 2 * log_weights.softmax(0).max():
            return []
        return [
            f"The weights are degenerate: about {share:.0%} of the posterior lies where they are "
            "greater than any particle's. Use smc, or reparameterise the model."
        ]

    @np.errstate(all="ignore")
    def missed_modes(self, log_evidence: float) -> list[str]:
        """Climb from points spread widely, for a mode that has mass and no particles."""
        plan, chain = self._plan, self._weighing.chain
        if plan.target.discrete:
            return []
        draws, size = self._draws.numpy(force=True), self._draws.shape[1]
        known = fit_cloud(draws, self._heights.numpy(force=True))
        density = plan.with_gradient or plan.problem.density
        search = ModeSearch(chain, chain.run, density, _SEARCH_EFFORT, known)
        starts = plan.target.draw_dispersed(64 if plan.problem.native else 8)
        search.look_widely(starts.numpy(force=True))
        for mode in search.modes:
            log_share = mode.log_mass + size / 2 * math.log(math.tau * math.e) - log_evidence
            distances = np.square(mode.metric.whiten(draws - mode.centre)).sum(1)
            if log_share > math.log(_LEAST_MODE_SHARE) and distances.min() > 4 * size + 16:
                return [
                    "The posterior has a mode that the particles missed, so the estimates leave it "
                    "out. Use a proposal that covers it, smc with more particles, or Tempered."
                ]
        return []
