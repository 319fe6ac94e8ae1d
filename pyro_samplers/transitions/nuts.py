"""The No-U-Turn sampler."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler import map_leaves, repeat
from ..geometry import Fit, Metric
from .hooks import with_metric
from .leapfrog import DIVERGENT_ENERGY, Dynamics, Phase, is_gentle
from .state import ONE, Density, State, Stats, acceptance_of, choose
from .step_size import StepSize


class _Momenta(NamedTuple):
    """What the U-turn criterion needs of a run of consecutive points."""

    first: Tensor
    last: Tensor
    total: Tensor

    def reversed(self) -> _Momenta:
        return _Momenta(-self.last, -self.first, -self.total)

    def joined(self, later: _Momenta) -> tuple[_Momenta, Tensor]:
        """Join two runs, and say whether the whole makes a U-turn.

        As in Stan, each run is also tried with the nearest point of the other. Otherwise a
        trajectory that has come full circle would pass.
        """
        whole = _Momenta(self.first, later.last, self.total + later.total)
        head = _Momenta(self.first, later.first, self.total + later.first)
        tail = _Momenta(self.last, later.last, self.last + later.total)
        return whole, whole.turns() | head.turns() | tail.turns()

    def turns(self) -> Tensor:
        return (self.first * self.total).sum().minimum((self.last * self.total).sum()) <= 0


class _Tree(NamedTuple):
    """A trajectory, and one point drawn from it in proportion to the points' weights."""

    front: Phase  # the end at which it grows
    sample: tuple[State, Tensor]  # with its energy
    log_weight: Tensor
    steps: Tensor
    evaluations: Tensor
    acceptance: Tensor  # the sum over the steps of min(1, exp(-energy error))
    unhalved: Tensor  # the same sum over the steps that needed no halving
    is_over: Tensor  # it has made a U-turn or diverged, or a subtree has


class NoUTurn(NamedTuple):
    """Double a trajectory, forwards or backwards, until it turns back, and draw a point from it.

    After Hoffman and Gelman (arXiv:1111.4246), with Betancourt's multinomial weights and criterion
    (arXiv:1701.02434). Loops and a stack replace the recursion, so that it compiles. Where the
    posterior is too stiff for a step, that step is halved, as in WALNUTS (arXiv:2506.18746).
    """

    density: Density
    metric: Metric
    epsilon: StepSize
    max_depth: int
    is_multinomial: bool = True
    learns_metric: bool = True
    is_diagonal: bool = False
    max_splits: Tensor = ONE  #: of one step

    @property
    def dynamics(self) -> Dynamics:
        return Dynamics(self.density, self.metric)

    def step(self, state: State) -> tuple[NoUTurn, State, Stats]:
        start = self.dynamics.at(state, torch.randn_like(state.position))
        energy = start.energy()
        zero, half = torch.zeros_like(energy), torch.full_like(energy, 0.5)
        slice_height = None if self.is_multinomial else -torch.rand_like(energy).log()

        def double(carry: tuple[_Tree, Phase, _Momenta, Tensor]) -> tuple:
            tree, back, momenta, depth = carry
            # To grow backwards is to reverse the trajectory and grow forwards.
            reverse = back.reversed(), tree.front.reversed(), momenta.reversed()
            front, back, momenta = choose(half, reverse, (tree.front, back, momenta))
            new, later = self._subtree(front, tree.steps + 1, energy, slice_height)
            momenta, turns = momenta.joined(later)
            # The new half is favoured, which moves the chain further.
            chance = acceptance_of(new.log_weight - tree.log_weight) * ~new.is_over
            tree = _Tree(
                new.front,
                choose(chance, new.sample, tree.sample),
                torch.logaddexp(tree.log_weight, new.log_weight),
                tree.steps + new.steps,
                tree.evaluations + new.evaluations,
                tree.acceptance + new.acceptance,
                tree.unhalved + new.unhalved,
                new.is_over | turns,
            )
            return tree, back, momenta, depth + 1

        root = _Tree(start, (state, energy), zero, zero, zero, zero, zero, zero > 0)
        carry = root, start, _Momenta(*[start.momentum] * 3), zero
        tree, back, _, depth = repeat(self.max_depth, double, carry, lambda c: c[0].is_over)
        acceptance, error = tree.acceptance / tree.steps, tree.front.energy() - energy
        diverged = (error > DIVERGENT_ENERGY) & (error < math.inf)  # a wall is no divergence
        state, energy = tree.sample
        stats = Stats(
            ONE, acceptance, tree.evaluations, diverged.double(), energy=energy, depth=depth
        )
        # Under weak forces the errors come of jumps in the density, which no shorter step cures.
        forces = torch.stack([end.force.square().sum() for end in (back, start, tree.front)])
        excused = is_gentle(self.epsilon.value, forces.max()) & (tree.steps > 1)
        # A step that had to be halved was too long, however well its halves did.
        statistic = (tree.unhalved / tree.steps).maximum(excused * self.epsilon.target)
        return self._replace(epsilon=self.epsilon.updated(statistic)), state, stats

    def _subtree(
        self, start: Phase, size: Tensor, energy: Tensor, slice_height: Tensor | None
    ) -> tuple[_Tree, _Momenta]:
        """Build the ``size`` points after ``start``, or fewer if they diverge or a part turns.

        Row k of the stack holds a finished run of 2^k points. Each new point is joined with the
        runs that it completes, as a carry passes through a binary counter.
        """
        zero = torch.zeros_like(energy)
        rows = torch.arange(self.max_depth, dtype=torch.float64, device=energy.device)

        def grow(carry: tuple[_Tree, _Momenta, _Momenta]) -> tuple[_Tree, _Momenta, _Momenta]:
            tree, _, stack = carry
            path, splits = self.dynamics.with_step_halving(
                tree.front, self.epsilon.value, ONE, self.max_splits
            )
            front, steps = path.end, tree.steps + 1
            point = front.point, front.energy()
            # A step that the way back would take otherwise ends the trajectory, as a wall does.
            error = torch.where(path.log_ratio > -math.inf, point[1] - energy, math.inf)
            own = -error if slice_height is None else (error <= slice_height).double().log()
            log_weight = torch.logaddexp(tree.log_weight, own)
            sample = choose(acceptance_of(own - log_weight), point, tree.sample)

            def join(carry: tuple[_Momenta, Tensor, Tensor]) -> tuple[_Momenta, Tensor, Tensor]:
                run, row, is_over = carry
                run, turns = map_leaves(lambda x: x[row.long()[None]][0], stack).joined(run)
                return run, row + 1, is_over | turns

            completed = (steps % 2 ** (rows + 1) == 0).sum()
            alone = _Momenta(*[front.momentum] * 3), zero, ~(error <= DIVERGENT_ENERGY)
            run, row, is_over = repeat(completed, join, alone)
            stack = map_leaves(lambda x, y: torch.where((rows == row)[:, None], x, y), run, stack)
            acceptance, spent = acceptance_of(-error), tree.evaluations + path.evaluations
            sums = tree.acceptance + acceptance, tree.unhalved + acceptance * (splits == 1)
            return _Tree(front, sample, log_weight, steps, spent, *sums, is_over), run, stack

        sample = start.point, energy
        empty = _Tree(start, sample, zero - math.inf, zero, zero, zero, zero, zero > 0)
        run = _Momenta(*[start.momentum] * 3)
        stack = map_leaves(lambda x: x.expand(self.max_depth, -1), run)
        return repeat(size, grow, (empty, run, stack), lambda carry: carry[0].is_over)[:2]

    def fitted(self, fit: Fit) -> NoUTurn:
        return with_metric(self, fit)
