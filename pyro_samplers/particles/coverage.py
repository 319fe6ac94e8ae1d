"""Notices posterior mass that the particles never reached, which their weights cannot show."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from ..chains.runner import Runner
from ..geometry import Fit
from ..kernels import Plan
from ..kernels.coverage import has_gap, stepped
from ..kernels.unvisited_modes import new_explorer
from ..kernels.weighing import Weighing
from ..warmup.modes.search import Basin, find_modes, shares_in
from ..warmup.modes.starts import widened
from .shape import fit_particles
from .weights import ancestors, is_uneven

_PROBES, _EXPLORED = 400, 4000
_SEARCH_EFFORT = 200  # as in so many steps of warm-up
_STARTS = 64, 8  # native, and through torch
_LEAST_MODE_SHARE = 0.03
_LEAST_UNREACHED_SHARE = 0.02


class Coverage:
    """The checks for mass that weighted particles have missed. Some weight must be positive.

    ``modes`` are those of a search that has been made already.
    """

    def __init__(
        self,
        plan: Plan,
        weighing: Weighing,
        positions: Tensor,
        log_weights: Tensor,
        modes: list[Basin] | None = None,
    ) -> None:
        self._plan, self._weighing, self._modes = plan, weighing, modes
        self._draws = positions[ancestors(log_weights, _PROBES, "multinomial")]
        self._log_densities = weighing.at(self._draws).state.log_density

    def gaps(self, too_heavy: float) -> list[str]:
        """Try steps from the draws, for log weights that the proposal would hardly produce."""
        target, log_ratios = self._plan.target, []
        for ends in stepped(self._draws), target.draw_dispersed(_PROBES):
            ends = torch.where(target.is_discrete, ends.round(), ends)
            there, log_weights = self._weighing.at(ends)
            log_ratios.append((there.log_density - self._log_densities)[log_weights >= too_heavy])
        if not has_gap(torch.cat(log_ratios), _PROBES):
            return []
        return [
            "The proposal has little or no density in a part of the posterior, so the estimates "
            "leave that part out. Widen the proposal, or mix it with Prior."
        ]

    def unreached(self, log_weights: Tensor) -> list[str]:
        """See how often the chain that the proposal was fitted to goes where no particle did."""
        fit, explorer = self._weighing.fit, self._weighing.explorer
        if fit is None or explorer is None or self._plan.target.discrete:
            return []
        positions = fit.positions
        if self._plan.compiled.native and is_uneven(log_weights):  # a funnel's neck is seldom seen
            positions = self._weighing.runner.run(explorer, _EXPLORED)[1].states.position
        visited = self._weighing.at(self._draws.new_tensor(positions)).log_weight
        share = float((visited > log_weights.max()).double().mean())
        # Under a tail that is light enough, that region holds about the heaviest particle's share.
        if share < _LEAST_UNREACHED_SHARE + 2 * log_weights.softmax(0).max():
            return []
        return [
            f"The weights are degenerate: about {share:.0%} of the posterior lies where they are "
            "greater than any particle's. Use smc, or reparameterise the model."
        ]

    @cached_property
    def modes(self) -> list[Basin]:
        """The posterior's modes. None are looked for if the model has discrete latents."""
        if self._modes or self._plan.target.discrete:
            return self._modes or []
        known = fit_particles(self._draws.numpy(force=True), self._log_densities.numpy(force=True))
        return modes_around(self._plan, self._weighing.runner, known)

    def may_slight_a_mode(self) -> bool:
        """Whether the mass, or the draws, are spread over several modes.

        Estimates of mass are too noisy to show that the draws' shares are right.
        """
        return bool((np.maximum(*self._shares) > _LEAST_MODE_SHARE / 3).sum() > 1)

    def missed_modes(self) -> list[str]:
        due, held = self._shares
        if not ((due > _LEAST_MODE_SHARE) & (held == 0)).any():
            return []
        return [
            "The posterior has a mode that the particles missed, so the estimates leave it "
            "out. Use a proposal that covers it, smc with more particles, or Tempered."
        ]

    @cached_property
    def _shares(self) -> tuple[np.ndarray, np.ndarray]:
        """Each mode's share of the mass and of the draws. A funnel's neck counts for no mass."""
        modes, draws = self.modes, self._draws.numpy(force=True)
        if len(modes) < 2:
            return np.ones(1), np.ones(1)
        due = softmax([mode.log_mass for mode in modes]) * [not mode.is_neck for mode in modes]
        return due, shares_in(self._weighing.runner, modes, draws)


def modes_around(plan: Plan, runner: Runner, fit: Fit) -> list[Basin]:
    """Search from a fit's draws and from dispersed starts. The fit may span several modes."""
    density, count = plan.with_gradient or plan.compiled.density, _STARTS[not plan.compiled.native]
    chain = new_explorer(runner, density, plan.example, _SEARCH_EFFORT).noting(fit=fit)
    starts = widened(plan.compiled, plan.target.draw_dispersed(count), plan.example)
    return find_modes(runner, chain, np.vstack([starts, fit.positions[:count]]), is_thorough=True)
