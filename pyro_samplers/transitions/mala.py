"""The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie, Bernoulli 2, 1996)."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Fit, Metric
from .hooks import with_metric
from .leapfrog import DIVERGENT_ENERGY
from .state import ONE, Density, State, Stats, acceptance_of, choose
from .step_size import StepSize


def langevin_proposal(
    density: Density, metric: Metric, h: Tensor, current: State
) -> tuple[State, Tensor, Tensor]:
    """Draw x' from q(x' | x) = N(x + h Σ ∇log p(x), 2h Σ), for the metric's Σ = A Aᵀ.

    Returns:
        x', log q(x' | x) and log q(x | x'). The two lack the same constant.
    """
    # In the coordinates A⁻¹ x the gradient is Aᵀ ∇log p, and Σ is the identity.
    noise = torch.randn_like(current.position)
    jump = h * metric.whiten_gradient(current.gradient) + (2 * h).sqrt() * noise
    proposed = density(current.position + metric.colour(jump))
    drift_back = h * metric.whiten_gradient(proposed.gradient)
    log_forward = -noise.square().sum() / 2
    log_backward = -(jump + drift_back).square().sum() / (4 * h)
    return proposed, log_forward, log_backward


class MALA(NamedTuple):
    """Accept a Langevin step x' with probability min(1, p(x') q(x | x') / (p(x) q(x' | x))).

    The step is x' = x + h Σ ∇log p(x) + √(2h Σ) ξ, for standard normal ξ. Warm-up tunes the
    leapfrog step ε that makes the same proposal, so h = ε²/2.
    """

    density: Density
    metric: Metric
    epsilon: StepSize
    learns_metric: bool = True
    is_diagonal: bool = False

    def step(self, state: State) -> tuple[MALA, State, Stats]:
        h = self.epsilon.value**2 / 2
        proposed, log_forward, log_backward = langevin_proposal(self.density, self.metric, h, state)
        here, there = state.log_density + log_forward, proposed.log_density + log_backward
        log_ratio = there - here
        acceptance = acceptance_of(log_ratio)
        # With the noise as a momentum, each side of the ratio is minus a Hamiltonian.
        state, log_joint = choose(acceptance, (proposed, there), (state, here))
        diverged = (log_ratio < -DIVERGENT_ENERGY) & (log_ratio > -math.inf)
        stats = Stats(ONE, acceptance, ONE, diverged.double(), energy=-log_joint)
        return self._replace(epsilon=self.epsilon.updated(acceptance)), state, stats

    def fitted(self, fit: Fit) -> MALA:
        return with_metric(self, fit)
