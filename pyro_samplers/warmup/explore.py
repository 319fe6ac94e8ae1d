"""Find the posterior's bulk and shape, by rounds of draws and fits of the metric."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..chains.chain import Chain, Trace
from ..geometry import Dense, Fit, Metric, as_torch, fit_metric, unit_metric
from ..transitions import Density, KineticLangevin, State, StepSize, scalar
from ..transitions.langevin import MAX_STEPS
from .differences import ProbingWalk
from .mixing import worst_autocorrelation_time
from .rivals import Rivals

_SCOUTING_STEPS = 3
_WALKS_PER_DIMENSION = 2
_MOST_THINNING, _MOST_WALK_THINNING = 4, 32
_EXTRA_ROUNDS = 4
_LEAST_SHARE_MOVED = 0.2
_NEGLIGIBLE_NOISE = 0.004
_MOST_DRAWS_PER_FIT = 600
_MOST_CELLS_PER_FIT = 2**21
NEGLIGIBLE_LOG_MASS = 5.0
_MOST_BOUTS, _PATIENCE = 16, 5
_WIDER_PEAK = 5.0  # in log density; a peak that is this much lower may yet hold more mass
_NEARBY_PEAK = 200.0  # in log density; a lower rival has most likely not finished climbing
_OUTLYING_DISTANCE, MOST_OUTLYING = 8.0, 8


def outlying(position: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The few coordinates in which a position is farthest from the draws, of those that are far."""
    distances = np.abs(position - draws.mean(0)) / draws.std(0)
    farthest = np.argsort(-distances)[:MOST_OUTLYING]
    return np.sort(farthest[distances[farthest] > _OUTLYING_DISTANCE])


class Explorer:
    """Drives a chain by Langevin, or by a random walk if the density has no gradient."""

    def __init__(self, chain: Chain, run: Callable[[int], Trace], density: Density) -> None:
        self.chain, self.run, self.density = chain, run, density
        self.size, self.device = len(chain.state.position), chain.state.position.device
        chain.take_density(density)
        self.has_gradient = len(chain.state.gradient) > 0
        self.strays: list[np.ndarray] = []  #: the high places where rivals stopped, away from home

    @property
    def mover(self) -> Any:
        return self.chain.transition

    @mover.setter
    def mover(self, mover: Any) -> None:
        self.chain.transition = mover

    def scout(self, start: State, budget: int) -> Fit:
        """Short rounds from ``start``, until the density is level and the metric stays put."""
        self._move_to(start)
        # Right for a Gaussian whose mode is about 1 away.
        metric = unit_metric(np.maximum(np.abs(_array(self.chain.state.gradient)), 1.0) ** -0.5)
        count = 24 + 3 * self.size // 2 if isinstance(metric, Dense) else 32
        for _ in range(max(1, budget // count)):
            self.mover = scout = self._scout_with(metric)
            fit = self._round(count, metric, mixed=False)._replace(step=scout.epsilon.value.item())
            growth, metric = np.log(fit.metric.scale / metric.scale), fit.metric
            if not _is_level(fit, len(self.chain.state.position)):
                self._try_newton_step(fit)
            elif growth.max() < 0.8 and growth.min() > -1.5:
                break
        return fit

    def challenge(self, fit: Fit, starts: Tensor, budget: int) -> Fit:
        """Move to any mode that rivals find and that makes the chain's own negligible.

        The search goes on while rivals fail to come home, and longer once they show other modes.
        """
        rivals = Rivals(self.chain, self.density, self.has_gradient, starts)
        margin, beaten = NEGLIGIBLE_LOG_MASS + self.size / 4, -math.inf
        patience, idle = 1 if self.has_gradient else 2, 0  # with none, a bout has fewer rivals
        is_small = isinstance(fit.metric, Dense)  # otherwise a peak says little of where mass is
        for bout in range(_MOST_BOUTS if is_small else 1):
            tops, heights = rivals.more(fit) if bout else rivals.first(fit)
            offsets = fit.metric.whiten(tops - fit.positions.mean(0))
            leads = heights - fit.log_densities.mean()
            # A Gaussian's peak leads by d/2. A poor mode's wide fit may reach over a better one.
            towers = leads > self.size / 2 + margin
            at_home = (np.square(offsets).sum(1) < 16 + 4 * self.size) & ~towers
            # A mode that differs in a few coordinates may be lost in the sum over all of them.
            if self.size > MOST_OUTLYING and not bout:
                unseen = tops[(leads > 0) & (at_home | (not is_small))]
                self.strays += [top for top in unseen if len(outlying(top, fit.positions))]
            leads[at_home] = -math.inf
            home, best = fit, leads.argmax()
            if is_small and leads[best] > -_WIDER_PEAK - 2 * self.size:  # if ten times as wide
                self.strays.append(tops[best])
            if leads[best] > -_WIDER_PEAK and heights[best] > beaten + margin:
                start = self._state_at(starts.new_tensor(tops[best]))
                fit, beaten = self._contest(fit, start, budget, margin), heights[best]
            if fit is home and (towers[best] or (not bout and at_home.mean() > 0.3)):
                break  # a tower without mass is a funnel's neck, and would only be found again
            patience = _PATIENCE if leads[best] > -_NEARBY_PEAK else patience
            idle = idle + bool(bout) if fit is home else 0
            if idle >= patience:
                break
        return fit

    def refine(self, fit: Fit, counts: list[int]) -> Fit:
        """A round for each count, and more while the fit keeps changing."""
        if self.has_gradient:
            self.mover = self.mover._replace(max_steps=scalar(MAX_STEPS))
        thinning, most = 1, _MOST_THINNING if self.has_gradient else _MOST_WALK_THINNING
        for index, count in enumerate(counts + counts[-1:] * _EXTRA_ROUNDS):
            self.mover = self.mover.fitted(fit)
            old, fit = fit, self._round(count, fit.metric, mixed=True, thinning=thinning)
            if self.has_gradient and _share_moved(fit) < _LEAST_SHARE_MOVED:
                fit = self._round_of_single_steps(count, old.metric)
            drifts = _drifts(fit, len(self.chain.state.position))
            steady = (fit.metric.scale / old.metric.scale).max() < 1.5 and not drifts
            if steady and (index + 1 >= len(counts) or fit.noise() < _NEGLIGIBLE_NOISE):
                break
            time = thinning * worst_autocorrelation_time(fit.positions)
            thinning = min(math.ceil(time / 3), most)
        return fit

    def _round_of_single_steps(self, count: int, metric: Metric) -> Fit:
        """Long trajectories may all end beyond a wall, and a fit to a few points is flat."""
        self.mover = self.mover._replace(max_steps=scalar(1))
        fit = self._round(count, metric, mixed=True, thinning=_MOST_THINNING)
        self.mover = self.mover._replace(max_steps=scalar(MAX_STEPS))
        return fit

    def _contest(self, fit: Fit, start: State, budget: int, margin: float) -> Fit:
        home = self.chain.transition, self.chain.state
        rival = self.scout(start, budget)
        if rival.log_mass() > fit.log_mass() + margin:
            return rival
        self.chain.transition, self.chain.state = home
        return fit

    def _scout_with(self, metric: Metric) -> KineticLangevin | ProbingWalk:
        metric = as_torch(metric, self.device)
        if not self.has_gradient:
            epsilon = StepSize.seeking(2 * self.size**-0.5, 0.3)
            return ProbingWalk(
                self.density, metric, epsilon, scalar(_WALKS_PER_DIMENSION * self.size)
            )
        epsilon = StepSize.seeking(self.size**-0.25, 0.8)
        momentum = torch.zeros_like(self.chain.state.gradient)
        return KineticLangevin(self.density, metric, epsilon, momentum, scalar(_SCOUTING_STEPS))

    def _round(self, count: int, metric: Metric, mixed: bool, thinning: int = 1) -> Fit:
        kept = min(count, _MOST_DRAWS_PER_FIT, max(24, _MOST_CELLS_PER_FIT // self.size))
        self.chain.thinning = thinning * count // kept
        states = self.run(kept).states
        late = slice(kept // 10 if mixed else kept // 3, None)
        x, g = self._coordinates(states.position[late]), states.gradient[late]
        step = self.mover.epsilon.value.item()
        try:
            fitted = fit_metric(x, g, metric, min(step, 1.0), mixed)
        except np.linalg.LinAlgError:
            fitted = metric
        usable = 1e-100 < fitted.scale.min() and fitted.scale.max() < 1e100
        return Fit(x, g, states.log_density[late], fitted if usable else metric, step)

    def _try_newton_step(self, fit: Fit) -> None:
        """Jump to the fit's mode if that gains far more than a chain at rest could."""
        mode = self._state_at(torch.from_numpy(fit.mode()).to(self.device))
        if mode.log_density > self.chain.state.log_density + 10 + 2 * self.size:
            self._move_to(mode)

    def _state_at(self, coordinates: Tensor) -> State:
        return self.density(coordinates)

    def _coordinates(self, positions: np.ndarray) -> np.ndarray:
        return positions

    def _move_to(self, state: State) -> None:
        flat = torch.zeros_like(state.position)  # until the walk takes its first differences
        self.chain.state = state if self.has_gradient else state._replace(gradient=flat)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def _share_moved(fit: Fit) -> float:
    return np.diff(fit.positions[:, 0]).astype(bool).mean()


def _is_level(fit: Fit, size: int) -> bool:
    """At rest, a Gaussian's log density has variance d/2. Discrete coordinates count towards d."""
    return np.ptp(fit.log_densities) < 6 + 6 * math.sqrt(size / 2) and not _drifts(fit, size)


def _drifts(fit: Fit, size: int) -> bool:
    third = max(len(fit.log_densities) // 3, 1)
    rise = fit.log_densities[-third:].mean() - fit.log_densities[:third].mean()
    return abs(rise) > 2 + 1.5 * math.sqrt(size / 2)
