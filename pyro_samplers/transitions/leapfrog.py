"""Leapfrog trajectories, with steps halved where the posterior is too stiff for them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import repeat
from ..geometry import Metric
from .state import ONE, ZERO, Density, State

DIVERGENT_ENERGY = 1000.0
_MAX_ERROR = 4.0
_GENTLE_KICK = 0.4


class Phase(NamedTuple):
    """A point of phase space. The momentum and the force are in the metric's white coordinates."""

    point: State
    momentum: Tensor
    force: Tensor

    def energy(self) -> Tensor:
        return energy_of(self.point, self.momentum)

    def reversed(self) -> Phase:
        return self._replace(momentum=-self.momentum)


class Trajectory(NamedTuple):
    """The end of a leapfrog trajectory, and what happened along it."""

    end: Phase
    log_ratio: Tensor  #: of the Metropolis test
    evaluations: Tensor
    is_unstable: Tensor  #: it was abandoned, as its steps were too long
    gentle: Tensor  #: no step changed the momentum much, so shorter ones would do no better


def energy_of(point: State, momentum: Tensor) -> Tensor:
    """The Hamiltonian, |p|² / 2 - log p(x)."""
    return momentum.square().sum() / 2 - point.log_density


def is_gentle(epsilon: Tensor, squared_force: Tensor) -> Tensor:
    """Whether a step changes the momentum so little that a shorter one would do no better."""
    return epsilon**2 * squared_force < _GENTLE_KICK**2


class _Leap(NamedTuple):
    phase: Phase
    least: Tensor  # of |force|² so far
    most: Tensor
    leaps: Tensor


class Dynamics(NamedTuple):
    """Hamiltonian dynamics on a density, with the metric's covariance as inverse mass matrix."""

    density: Density
    metric: Metric
    #: ω², the mean curvature of -log p in the metric's units. With 0, steps are plain leapfrog.
    curvature: Tensor = ZERO

    def at(self, point: State, momentum: Tensor) -> Phase:
        return Phase(point, momentum, self.metric.whiten_gradient(point.gradient))

    def step(self, start: Phase, epsilon: Tensor) -> Phase:
        """One leapfrog step: half a kick, a drift, and half a kick.

        A kick of tan(ωε/2)/ω and a drift of sin(ωε)/ω, for ε/2 and ε, conserve the energy exactly
        on a Gaussian of curvature ω². So only the posterior's departure from that limits the step.
        """
        kick = epsilon / 2 * (1 + self.curvature * epsilon**2 / 12)  # the tangent's series
        drift = 2 * kick / (1 + self.curvature * kick**2)
        halfway = start.momentum + kick * start.force
        point = self.density(start.point.position + drift * self.metric.colour(halfway))
        force = self.metric.whiten_gradient(point.gradient)
        return Phase(point, halfway + kick * force, force)

    def leapfrog(
        self, start: Phase, epsilon: Tensor, steps: Tensor, max_error: Tensor
    ) -> Trajectory:
        """Take ``steps`` leapfrog steps, or fewer if they diverge or exceed ``max_error``.

        That limits the range of ε² (|force|² + ω² |p|²) / 8 along the way, and marks the trajectory
        unstable. For a Gaussian that is the error in energy. Unlike that error it ignores jumps in
        the density, which no shorter step would cure.
        """

        def size_of(phase: Phase) -> Tensor:
            return (phase.force.square() + self.curvature * phase.momentum.square()).sum()

        def leap(last: _Leap) -> _Leap:
            phase = self.step(last.phase, epsilon)
            size = size_of(phase)
            return _Leap(phase, last.least.minimum(size), last.most.maximum(size), last.leaps + 1)

        def is_unstable(last: _Leap) -> Tensor:
            # To compare with a scalar on the host, vmap may wait to copy it to the device.
            return epsilon**2 / 8 * (last.most - last.least) - max_error > 0

        size, energy = size_of(start), start.energy()
        hopeless = -DIVERGENT_ENERGY - energy
        last = repeat(
            steps,
            leap,
            _Leap(start, size, size, ZERO),
            until=lambda last: (last.phase.point.log_density < hopeless) | is_unstable(last),
        )
        end, log_ratio = last.phase, energy - last.phase.energy()
        gentle = is_gentle(epsilon, last.most)
        return Trajectory(end, log_ratio, last.leaps, is_unstable(last), gentle)

    def with_step_halving(
        self, start: Phase, epsilon: Tensor, steps: Tensor, max_steps: Tensor
    ) -> tuple[Trajectory, Tensor]:
        """Halve the step until the trajectory is stable. Also returns the splits of a step.

        The move is reversible only if the way back would stop at the same step, so it is refused
        otherwise (as in Bou-Rabee, Carpenter, Kleppe and Liu, arXiv:2506.18746).
        """

        def search(start: Phase, splits_below: Tensor) -> tuple[Trajectory, Tensor]:
            def attempt(carry: tuple[Trajectory, Tensor]) -> tuple[Trajectory, Tensor]:
                spent, splits = carry[0].evaluations, 2 * carry[1]
                max_error = torch.where(2 * splits * steps > max_steps, math.inf, _MAX_ERROR)
                path = self.leapfrog(start, epsilon / splits, steps * splits, max_error)
                return path._replace(evaluations=path.evaluations + spent), splits

            untried = Trajectory(start, ZERO, ZERO, ONE > 0, ONE > 0), ONE / 2
            passes = (splits_below > 1) * max_steps
            return repeat(
                passes,
                attempt,
                untried,
                lambda c: ~c[0].is_unstable | (2 * c[1] - splits_below >= 0),
            )

        def turn_back(carry: tuple[Any, tuple[Trajectory, Tensor]]) -> tuple[Any, Any]:
            path, splits = last = carry[1]
            plausible = path.log_ratio > -DIVERGENT_ENERGY
            return last, search(path.end.reversed(), splits * plausible)

        # Both ways are passes of one loop, so that the leapfrog step is compiled once.
        arrival = Trajectory(start.reversed(), ZERO, ZERO, ONE > 0, ONE > 0), 2 * max_steps
        (there, splits), (back, _) = repeat(2, turn_back, (arrival, arrival))
        log_ratio = torch.where(back.is_unstable, there.log_ratio, -math.inf)
        evaluations = there.evaluations + back.evaluations
        return there._replace(log_ratio=log_ratio, evaluations=evaluations), splits
