"""Generalised HMC: kinetic Langevin dynamics with a Metropolis test."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Fit, Metric, as_numpy, as_torch
from .leapfrog import DIVERGENT_ENERGY, Dynamics, energy_of
from .state import ONE, ZERO, Density, State, Stats, acceptance_of, choose, scalar
from .step_size import StepSize

MAX_STEPS = 1024
_PERSISTENCE = 0.3
_TRAJECTORY_LENGTH = 1.8  # in standard deviations; a Gaussian forgets its start after π/2
_ENDLESS = scalar(1e200)


class GeneralisedHMC(NamedTuple):
    """Generalised HMC: refresh the momentum in part, take leapfrog steps, and accept or turn back.

    The method is Horowitz's (Phys. Lett. B 268, 1991). The step and the trajectory's length vary at
    random, so that no orbit closes on itself.
    """

    density: Density
    metric: Metric
    epsilon: StepSize
    momentum: Tensor
    max_steps: Tensor
    length: Tensor = _ENDLESS
    learns_metric: bool = True
    learns_length: bool = True
    is_diagonal: bool = False
    curvature: Tensor = ZERO  #: as for ``Dynamics``

    def step(self, state: State) -> tuple[GeneralisedHMC, State, Stats]:
        noise = torch.randn_like(self.momentum)
        momentum = _PERSISTENCE * self.momentum + math.sqrt(1 - _PERSISTENCE**2) * noise
        shorter, longer = torch.rand(2, dtype=torch.float64, device=self.epsilon.value.device)
        epsilon = self.epsilon.value * (1 - 0.4 * shorter)
        length = self.length * (0.7 + 0.6 * longer)
        steps = (length / epsilon).ceil().minimum(self.max_steps)
        epsilon = epsilon.minimum(length / steps)
        dynamics = Dynamics(self.density, self.metric, self.curvature)
        start = dynamics.at(state, momentum)
        path, splits = dynamics.with_step_halving(start, epsilon, steps, self.max_steps)
        acceptance = acceptance_of(path.log_ratio)
        state, momentum = choose(acceptance, path.end[:2], (state, -momentum))
        # Shorter steps would meet a wall or a jump all the same, unless the first one does.
        is_at_wall = path.end.point.log_density == -math.inf
        excused = (is_at_wall | path.gentle) & (path.evaluations > 1)
        statistic = acceptance.maximum(excused * self.epsilon.target) * (splits == 1)
        moved = self._replace(epsilon=self.epsilon.updated(statistic), momentum=momentum)
        diverged = (path.log_ratio < -DIVERGENT_ENERGY) & (path.log_ratio > -math.inf)
        stats = Stats(ONE, acceptance, path.evaluations, diverged.double())
        return moved, state, stats._replace(energy=energy_of(state, momentum))

    def fitted(self, fit: Fit) -> GeneralisedHMC:
        metric, epsilon, length, curvature = self.metric, self.epsilon, self.length, self.curvature
        if self.learns_metric:
            fit = fit.diagonal() if self.is_diagonal else fit
            metric = as_torch(fit.metric, self.momentum.device)
            epsilon = epsilon.restarted(fit.step, reversals=3)
        if self.learns_length:
            fit = fit._replace(metric=as_numpy(metric))
            length = scalar(_TRAJECTORY_LENGTH * max(fit.widest(), self.learns_metric, 1e-100))
            if not epsilon.is_frozen:
                epsilon, curvature = epsilon._replace(ceiling=2 * length), scalar(fit.curvature())
        return self._replace(metric=metric, epsilon=epsilon, length=length, curvature=curvature)
