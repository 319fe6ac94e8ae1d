"""Find the posterior's bulk and shape, by rounds of Langevin draws and fits of the metric."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..chain import Chain, Trace
from ..geometry import Dense, Fit, Metric, as_torch, fit_metric, unit_metric
from ..transitions import Density, KineticLangevin, StepSize, adapt, scalar
from ..transitions.langevin import MAX_STEPS
from .climb import climb_each
from .differences import Differenced
from .mixing import worst_autocorrelation_time

_SCOUTING_STEPS = 3
_MOST_THINNING = 4
_MOST_CELLS_PER_FIT = 2**22
_NEGLIGIBLE_LOG_MASS = 5.0


class Explorer:
    """Drives a chain with a Langevin transition of its own. ``run`` makes a round of draws."""

    def __init__(
        self, chain: Chain, run: Callable[[int], Trace], density: Density, has_gradient: bool
    ) -> None:
        self.chain, self.run = chain, run
        self.density, self.has_gradient = density, has_gradient
        self.size = len(chain.state.position)
        self.mover: KineticLangevin

    def scout(self, start: Tensor, budget: int) -> Fit:
        """Short rounds from ``start``, until the density is level and the metric stays put."""
        metric = self._first_metric(start)
        dense = isinstance(metric, Dense)
        count = 24 + 3 * self.size // 2 if dense else 32
        step = self.size**-0.25
        density = (
            self.density if self.has_gradient else Differenced(self.density, self._placed(metric))
        )
        epsilon, momentum = StepSize.seeking(step, 0.8), torch.zeros_like(start)
        first = KineticLangevin(
            density, self._placed(metric), epsilon, momentum, scalar(_SCOUTING_STEPS)
        )
        self.chain.transition = self.mover = first
        self.chain.state = density(start)
        for _ in range(max(1, budget // count)):
            fit = self._round(count, metric, mixed=False)._replace(step=step)
            growth = np.log(fit.metric.scale / metric.scale)
            metric = fit.metric
            density = adapt(density, "fitted", fit)
            self._drive(first._replace(density=density, metric=self._placed(metric)))
            if _is_level(fit) and growth.max() < 0.8 and growth.min() > -1.5:
                break
        return fit

    def challenge(self, fit: Fit, rivals: Tensor, budget: int) -> Fit:
        """Climb from each rival start, and move to a mode that leaves the chain's own negligible."""
        evaluations = scalar(50 if self.has_gradient else 25)
        tops, heights = self.chain.call(
            climb_each, self.mover.density, self.mover.metric, rivals, evaluations
        )
        offsets = fit.metric.whiten(tops.numpy(force=True) - fit.positions.mean(0))
        elsewhere = np.square(offsets).sum(1) > 16 + 4 * self.size
        heights = np.where(elsewhere, heights.numpy(force=True), -math.inf)
        # A lower peak may yet hold more mass, if it is wider.
        if heights.max() < fit.log_densities.mean() - 5:
            return fit
        home = self.mover, self.chain.state
        rival = self.scout(tops[heights.argmax()], budget)
        margin = _NEGLIGIBLE_LOG_MASS + self.size / 4
        if _log_mass(rival) > _log_mass(fit) + margin:
            return rival
        self.chain.transition, self.chain.state = self.mover, _ = home
        return fit

    def refine(self, fit: Fit, counts: list[int]) -> Fit:
        """A round of full trajectories for each count, and more while the posterior proves wider."""
        self.mover = self.mover._replace(max_steps=scalar(MAX_STEPS if self.has_gradient else 8))
        thinning = 1
        for index, count in enumerate([*counts, counts[-1], counts[-1]]):
            self._drive(adapt(self.mover, "fitted", fit))
            old, fit = fit, self._round(count, fit.metric, mixed=True, thinning=thinning)
            time = thinning * worst_autocorrelation_time(fit.positions)
            thinning = min(math.ceil(time / 3), _MOST_THINNING)
            if index + 1 >= len(counts) and (fit.metric.scale / old.metric.scale).max() < 1.5:
                break
        return fit

    def _round(self, count: int, metric: Metric, mixed: bool, thinning: int = 1) -> Fit:
        kept = min(count, max(24, _MOST_CELLS_PER_FIT // self.size))
        self.chain.thinning = thinning * count // kept
        states = self.run(kept).states
        self.mover = self.chain.transition  # type: ignore[assignment]
        late = slice(kept // 10 if mixed else kept // 3, None)
        x, g, step = states.position[late], states.gradient[late], self.mover.epsilon.value.item()
        with np.errstate(all="ignore"):
            try:
                fitted = fit_metric(x, g, metric, min(step, 1.0), mixed)
            except np.linalg.LinAlgError:
                fitted = metric
            usable = 1e-100 < fitted.scale.min() and fitted.scale.max() < 1e100
        return Fit(x, g, states.log_density[late], fitted if usable else metric, step)

    def _drive(self, mover: KineticLangevin) -> None:
        self.chain.transition = self.mover = mover
        if not self.has_gradient:  # the differences have changed with the metric
            self.chain.state = mover.density(self.chain.state.position)

    def _first_metric(self, start: Tensor) -> Metric:
        """Right for a Gaussian whose mode is about 1 away."""
        if not self.has_gradient:
            return unit_metric(np.ones(self.size))
        steepness = self.density(start).gradient.abs().numpy(force=True)
        return unit_metric(np.maximum(steepness, 1.0) ** -0.5)

    def _placed(self, metric: Metric) -> Metric:
        return as_torch(metric, self.chain.state.position.device)


def _is_level(fit: Fit) -> bool:
    """At rest, a Gaussian's log density has variance d/2."""
    return np.ptp(fit.log_densities) < 6 + 6 * math.sqrt(fit.positions.shape[1] / 2)


def _log_mass(fit: Fit) -> float:
    """Of a Gaussian with the fit's covariance, up to a constant."""
    return fit.log_densities.mean() + fit.metric.log_volume()
