"""Non-reversible parallel tempering (Syed et al., arXiv:1905.02939)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..compiler import map_leaves, repeat, scan_rows
from ..geometry import Metric
from .leapfrog import Dynamics
from .metropolis import Metropolis
from .modes import ModeJump
from .moves import Block, WalkMove
from .path import Path
from .state import (
    NEVER,
    ONE,
    ZERO,
    Density,
    State,
    Stats,
    Transition,
    acceptance_of,
    advance,
    choose,
    scalar,
    select,
)
from .step_size import StepSize
from .sweep import Sweep

_LEAPFROG_STEPS, _WALKS = 3, 6


class Reference(NamedTuple):
    """The Gaussian q at the hot end. It is ``widths`` times as wide as a mode along each axis."""

    centre: Tensor
    axes: Metric  #: they whiten that mode
    widths: Tensor
    is_continuous: Tensor | None  #: for each axis; None if none is

    def draw(self) -> Tensor:
        return self.centre + self.axes.colour(self.widths * torch.randn_like(self.centre))

    def whiten(self, position: Tensor) -> Tensor:
        return self.axes.whiten(position - self.centre) / self.widths

    def log_density(self, position: Tensor) -> Tensor:
        return -self.whiten(position).square().sum(-1) / 2

    def __call__(self, state: State) -> State:
        """Evaluate q, with a gradient if the state has one."""
        x, gradient = state.position, state.gradient
        if len(gradient):
            gradient = -self.axes.colour_gradient(self.whiten(x) / self.widths)
        return state._replace(log_density=self.log_density(x), gradient=gradient)


class Replica(NamedTuple):
    """One replica's moves on p^β q^(1-β), and the metric that suits them if p is Gaussian."""

    density: Density
    reference: Reference
    beta: Tensor

    @property
    def path(self) -> Path:
        return Path(self.density, self.reference, self.beta, keeps_ratio=False)

    def colour(self, z: Tensor) -> Tensor:
        return self.reference.axes.colour(z * self._stretch())

    def whiten_gradient(self, g: Tensor) -> Tensor:
        return self.reference.axes.whiten_gradient(g) * self._stretch()

    def moved(self, state: State, epsilon: Tensor, sweeps: Sequence[Sweep]) -> tuple[State, Stats]:
        state, stats = self.path.tempered(state), Stats(evaluations=ONE)
        for sweep in sweeps:
            _, state, stats = advance((self._tempered_sweep(sweep), state, stats))
        acceptance = ZERO
        if self.reference.is_continuous is not None:
            # The step varies widely, since the modes' widths may.
            epsilon = epsilon * (1.5 * torch.rand_like(epsilon) - 1).exp()
            state, spent = (self._leap if len(state.gradient) else self._walk)(state, epsilon)
            acceptance, stats = spent.acceptance / spent.tests, stats.plus(spent)
        return self.density(state.position), stats._replace(acceptance=acceptance)

    def _leap(self, state: State, epsilon: Tensor) -> tuple[State, Stats]:
        momentum, steps = torch.randn_like(state.position), scalar(_LEAPFROG_STEPS)
        dynamics = Dynamics(self.path, cast(Metric, self))
        path = dynamics.leapfrog(dynamics.at(state, momentum), epsilon, steps, NEVER)
        acceptance = acceptance_of(path.log_ratio)
        return choose(acceptance, path.end.point, state), Stats(ONE, acceptance, path.evaluations)

    def _walk(self, state: State, epsilon: Tensor) -> tuple[State, Stats]:
        block, step = Block.whole(len(state.position)), StepSize(epsilon, ZERO, NEVER)
        walk = Metropolis(self.path, WalkMove(block, cast(Metric, self), step, None, learns=False))
        return repeat(_WALKS, advance, (walk, state, Stats()))[1:]

    def _tempered_sweep(self, sweep: Sweep) -> Sweep:
        if (groups := sweep.groups) is None:
            return sweep._replace(density=self.path)
        tempered = groups._replace(terms=lambda position: self.beta * groups.terms(position))
        return sweep._replace(density=self.path, groups=tempered)

    def _stretch(self) -> Tensor:
        precision = self.beta + (1 - self.beta) / self.reference.widths.square()
        return precision.rsqrt() * cast(Tensor, self.reference.is_continuous)


class Ladder(NamedTuple):
    """Move the hot replicas, offer swaps to the even or odd pairs in turn, and move the chain.

    Like its kernel, it takes and gives states with no gradient.
    """

    kernel: Transition  #: at β = 1, on the target itself
    density: Density  #: of the replicas
    sweeps: tuple[Sweep, ...]  #: of their discrete coordinates
    jump: Metropolis | None  #: at β = 1, between known modes
    reference: Reference
    betas: Tensor  #: from 1 down to 0
    replicas: State  #: one row for each β below 1, with the target's own density
    epsilons: StepSize  #: one for each replica
    swaps: Tensor  #: for each pair, the sum of its chances to swap
    passes: Tensor = ZERO

    def step(self, state: State) -> tuple[Ladder, State, Stats]:
        replicas, spent = self._moved_replicas()
        cold = self.density(state.position)
        states = map_leaves(lambda first, rest: torch.cat([first[None], rest]), cold, replicas)
        states, chances = self._swapped(states)
        jump, cold = self.jump, map_leaves(lambda rows: rows[0], states)
        stats = Stats(evaluations=spent.evaluations.sum() + 2)
        if jump is not None:  # its test counts, as it may be all that moves in a narrow mode
            jump, cold, stats = advance((jump, cold, stats))
        kernel, cold, stats = advance((self.kernel, cold._replace(gradient=state.gradient), stats))
        if jump is not None:  # the kernel suits the first mode, and is bound to fail in a narrower
            is_judged = cast(ModeJump, jump.move).is_in_first(cold)
            stats = stats._replace(divergences=stats.divergences * is_judged)
        moved = self._replace(
            kernel=kernel,
            jump=jump,
            replicas=map_leaves(lambda rows: rows[1:], states),
            epsilons=self.epsilons.updated(spent.acceptance),
            swaps=self.swaps + chances,
            passes=self.passes + 1,
        )
        return moved, cold, stats

    @property
    def swap_rates(self) -> Tensor:
        return self.swaps / self.passes.clamp(min=1)

    def frozen(self) -> Ladder:
        """Reset the swap counts. Warm-up does so between its rounds too."""
        return self._replace(swaps=torch.zeros_like(self.swaps), passes=ZERO)

    def _moved_replicas(self) -> tuple[State, Stats]:
        fresh = self.density(self.reference.draw())

        def move(_: None, row: tuple[State, Tensor, Tensor]) -> tuple[None, tuple[State, Stats]]:
            state, beta, epsilon = row
            # At β = 0 the target only says where the support is, which has no fresh integers.
            state = select((beta == 0) & (fresh.log_density > -math.inf), fresh, state)
            return None, Replica(self.density, self.reference, beta).moved(
                state, epsilon, self.sweeps
            )

        return scan_rows(move, None, (self.replicas, self.betas[1:], self.epsilons.value))[1]

    def _swapped(self, states: State) -> tuple[State, Tensor]:
        excess = states.log_density - self.reference.log_density(states.position)
        chances = acceptance_of((self.betas[:-1] - self.betas[1:]) * (excess[1:] - excess[:-1]))
        levels = torch.arange(len(self.betas), device=chances.device)
        offered = (levels[:-1] + self.passes) % 2 == 0
        swapped = (offered & (torch.rand_like(chances) < chances)).long()
        proposal = levels + pad(swapped, (0, 1)) - pad(swapped, (1, 0))
        return map_leaves(lambda rows: rows[proposal], states), chances
