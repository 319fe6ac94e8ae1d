"""Generalised HMC: kinetic Langevin dynamics with a Metropolis test."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Fit, Metric, as_numpy, as_torch
from .leapfrog import DIVERGENT_ENERGY, Dynamics, energy_of
from .state import ONE, Density, State, Stats, acceptance_of, choose, scalar
from .step_size import StepSize

MAX_STEPS = 1024
_PERSISTENCE = 0.3
_DURATION = 1.8  # in standard deviations; a Gaussian forgets its start after π/2
_ENDLESS = scalar(1e200)


class KineticLangevin(NamedTuple):
    """Generalised HMC: refresh the momentum in part, take leapfrog steps, and accept or turn back.

    The method is Horowitz's (Phys. Lett. B 268, 1991). The step and the trajectory's length vary at
    random, so that no orbit closes on itself.
    """

    density: Density
    metric: Metric
    epsilon: StepSize
    momentum: Tensor
    max_steps: Tensor
    duration: Tensor = _ENDLESS
    learns_metric: bool = True
    learns_duration: bool = True

    def step(self, state: State) -> tuple[KineticLangevin, State, Stats]:
        noise = torch.randn_like(self.momentum)
        momentum = _PERSISTENCE * self.momentum + math.sqrt(1 - _PERSISTENCE**2) * noise
        shorter, longer = torch.rand(2, dtype=torch.float64, device=self.epsilon.value.device)
        epsilon = self.epsilon.value * (1 - 0.4 * shorter)
        duration = self.duration * (0.7 + 0.6 * longer)
        steps = (duration / epsilon).ceil().minimum(self.max_steps)
        epsilon = epsilon.minimum(duration / steps)
        dynamics = Dynamics(self.density, self.metric)
        path, splits = dynamics.refined(state, momentum, epsilon, steps, self.max_steps)
        acceptance = acceptance_of(path.log_ratio)
        state, momentum = choose(acceptance, (path.end, path.momentum), (state, -momentum))
        # Shorter steps would meet a wall or a jump all the same, unless the first one does.
        excused = ((path.end.log_density == -math.inf) | path.gentle) & (path.evaluations > 1)
        merit = acceptance.maximum(excused * self.epsilon.target) * (splits == 1)
        moved = self._replace(epsilon=self.epsilon.updated(merit), momentum=momentum)
        diverged = (path.log_ratio < -DIVERGENT_ENERGY) & (path.log_ratio > -math.inf)
        stats = Stats(ONE, acceptance, path.evaluations, diverged.double())
        return moved, state, stats._replace(energy=energy_of(state, momentum))

    def fitted(self, fit: Fit) -> KineticLangevin:
        metric, epsilon, duration = self.metric, self.epsilon, self.duration
        if self.learns_metric:
            metric = as_torch(fit.metric, self.momentum.device)
            epsilon = epsilon.restarted(fit.step, reversals=3)
        if self.learns_duration:
            widest = fit._replace(metric=as_numpy(metric)).widest()
            duration = scalar(_DURATION * max(widest, float(self.learns_metric), 1e-100))
            epsilon = epsilon if epsilon.is_frozen else epsilon._replace(ceiling=2 * duration)
        return self._replace(metric=metric, epsilon=epsilon, duration=duration)
