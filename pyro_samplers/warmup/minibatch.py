"""Warm-up for minibatch gradients, which passes over the whole data as seldom as it can."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..chains.chain import Chain
from ..compiler import scan
from ..geometry import Fit, Metric, as_numpy, as_torch
from ..transitions import Density, scalar
from ..transitions.state import ZERO
from ..transitions.stochastic import Estimate, StochasticLangevin
from ..transitions.unadjusted import STEP_TIMES_CURVATURE
from .climb import climb_each
from .explore import Explorer
from .schedule import Means, WarmUp

_MOST_PROBES = 512


class MinibatchWarmUp(WarmUp):
    """Explore a fixed sample of the rows, correct that on all of them, then measure the noise.

    Args:
        sampled: The density on that sample, scaled up. None if the data are no larger.
    """

    def __init__(
        self,
        chain: Chain,
        means: Means,
        sampled: Density | None,
        learns_metric: bool,
        learns_step: bool,
    ) -> None:
        super().__init__(chain, means)
        self.sampled, self.learns_metric, self.learns_step = sampled, learns_metric, learns_step

    def run(self, thinning: int | None) -> None:
        super().run(thinning)
        self.chain.state = self.means.own(self.chain.state.position)

    def _prepare(self) -> None:
        chain, own, device = self.chain, self.means.own, self.chain.state.position.device
        sgld = chain.transition
        assert isinstance(sgld, StochasticLangevin)
        fit = self._explore_cheaply()
        if sgld.estimate.anchor is not None:
            centre = own(torch.from_numpy(fit.centre()).to(device))
            anchor = centre if centre.log_density > fit.log_densities.min() else chain.state
            sgld = sgld._replace(estimate=sgld.estimate._replace(anchor=anchor))
        if self.learns_metric:
            sgld = sgld._replace(metric=as_torch(fit.metric, device))
        if self.learns_step:
            stiffness = self._stiffness(sgld.estimate, as_numpy(sgld.metric), fit)
            sgld = sgld._replace(step_size=scalar(STEP_TIMES_CURVATURE / stiffness))
        chain.transition = sgld

    def _explore_cheaply(self) -> Fit:
        chain, steps, whole = self.chain, self.steps, self.means.own
        explorer = Explorer(chain, self._round, self.sampled or whole)
        fit = explorer.scout(chain.state, budget=4 * steps)
        fit = explorer.challenge(fit, self.means.rivals, budget=2 * steps)
        count = max(min(steps, 24 + min(explorer.size, 150)), 12)
        if self.sampled is None:
            return explorer.refine(fit, [count, max(3 * count, steps // 3)])
        # The sample's posterior has about the right shape, but lies many of its widths away.
        fit = explorer.refine(fit, [count])
        metric = as_torch(fit.metric, explorer.device)
        tops, _ = chain.call(climb_each, whole, metric, chain.state.position[None], scalar(200))
        explorer = Explorer(chain, self._round, whole)
        chain.transition, chain.state = explorer.mover._replace(density=whole), whole(tops[0])
        return explorer.refine(fit, [count])

    def _stiffness(self, estimate: Estimate, metric: Metric, fit: Fit) -> float:
        """Curvature plus noise, each in its worst direction. Variances grow by h/2 times this."""
        curvature = fit._replace(metric=metric).stiffest()
        curvature = max(curvature, 1.0) if self.learns_metric else curvature
        if estimate.plates:
            probes = min(max(self.steps, 32), _MOST_PROBES)
            rows = np.arange(probes) % len(fit.positions)
            positions = self.chain.state.position.new_tensor(fit.positions[rows])
            gradients = self.chain.call(_gradients_at, estimate, positions).numpy(force=True)
            noise = np.nan_to_num(metric.whiten_gradient(gradients - fit.gradients[rows]))
            curvature += np.linalg.norm(noise, 2) ** 2 / probes
        return curvature if 0 < curvature < np.inf else 1.0


def _gradients_at(estimate: Estimate, positions: Tensor) -> Tensor:
    def probe(row: Tensor) -> tuple[Tensor, Tensor]:
        return row + 1, estimate(positions[row.long()[None]][0]).gradient

    return scan(scalar(len(positions)), len(positions), probe, ZERO)[1]
