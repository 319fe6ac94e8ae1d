"""Moves particles by our transitions, until they have forgotten where resampling put them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..chains.compiled_model import CompiledModel
from ..chains.rows import map_rows
from ..chains.runner import Runner
from ..compiler import repeat
from ..geometry import Fit, identity_like
from ..kernels import Plan
from ..proposals import CrankNicolson, Fitted, RandomWalk, Scope
from ..proposals.discrete import DerivedModel, default_sweeps
from ..target import ModelTarget
from ..target.prior import PriorTarget
from ..transitions import (
    Composition,
    Conditional,
    GeneralisedHMC,
    Metropolis,
    RandomScan,
    State,
    Stats,
    StepSize,
    Transition,
    WithinGibbs,
    hooks,
    scalar,
)
from ..transitions.independent import Importance
from ..transitions.path import Path, PathTerms, PriorStart, ProposalStart, at_beta
from ..transitions.state import advance, parts_of
from ..warmup.modes.peaks import continuous_block
from .mixtures import ModeProposal
from .shape import Memory, fit_particles
from .tails import far_moves

MOST_MOVES = 512
_ENOUGH_ACCEPTANCE = 0.4  # for independent proposals to need no local moves
_PATIENCE = 6  # moves in one stage, after which far moves join in for good
_MOST_LEAPFROG_STEPS = 64
_ROWS_WATCHED = 600


class ParticleSet(NamedTuple):
    """Particles, one in each row."""

    positions: Tensor
    values: Tensor
    log_ratios: Tensor  #: of the posterior to the start


class Moves:
    """The untuned transitions of SMC, on the path from ``importance`` or else from the prior."""

    def __init__(self, plan: Plan, runner: Runner, importance: Importance | None) -> None:
        compiled, target, half = plan.compiled, plan.target, scalar(0.5)
        self._runner, self._steep = runner, None
        continuous = tuple(name for name in plan.sites if name not in target.discrete)
        sweeps: tuple[Transition, ...] = ()
        if importance is not None:
            start = ProposalStart(importance.proposal, importance.reference)
            self._path = Path(compiled.density, start, half)
        else:
            assert isinstance(target, ModelTarget)
            prior = CompiledModel(PriorTarget(target), plan.example, compiled.backend)
            if plan.with_gradient:  # first, since its cached code saves recording the other
                self._steep = Path(plan.with_gradient, PriorStart(prior.density_and_gradient), half)
            self._path = Path(compiled.density, PriorStart(prior.density), half)
            if target.discrete:
                terms = PathTerms(compiled.terms, prior.terms, half)
                tempered = DerivedModel(target, self._path, terms, compiled.examples, {})
                sweeps = (default_sweeps(tempered, list(target.discrete)),)
        self._independent: Transition | None = None
        self._jumps = [proposal.jump for proposal in parts_of(importance, ModeProposal)][:1]
        self._local: Transition = Composition(sweeps)
        self._columns = np.flatnonzero(~target.is_discrete.numpy(force=True))
        self._block, self._is_slow = continuous_block(target), False
        if continuous:
            scope = plan.scope(self._test, Fitted())._replace(sites=continuous)
            self._independent = None if sweeps else Fitted().transition(scope)
            self._local = Composition((*sweeps, self._mixture(scope)))

    def _test(self, move: Any) -> Metropolis:
        return Metropolis(self._path, move)

    def _mixture(self, scope: Scope) -> RandomScan:
        position, fitted = scope.compiled.examples[0], Fitted().transition(scope)
        if self._steep is None:
            local = CrankNicolson().transition(scope), RandomWalk().transition(scope)
            return RandomScan.of((fitted, *local), [1, 2, 2], position)
        density, size = Conditional(self._steep, scope.block, position), len(scope.example)
        metric = identity_like(scope.example)
        epsilon, momentum = StepSize.seeking(size**-0.25, 0.8), torch.zeros_like(scope.example)
        langevin = GeneralisedHMC(density, metric, epsilon, momentum, scalar(_MOST_LEAPFROG_STEPS))
        return RandomScan.of((fitted, WithinGibbs(density, _Forgetful(langevin))), [1, 3], position)

    def mix(
        self, particles: ParticleSet, others: ParticleSet, beta: float
    ) -> tuple[ParticleSet, int]:
        """Move particles until they have mixed, and count the moves.

        The moves are fitted to ``others``, since tuning on the same particles would bias the
        evidence.
        """
        fit = self.fit(others.positions, beta) if len(self._columns) else None

        def tuned(transition: Transition) -> tuple[Path, Transition]:
            transition = transition if fit is None else hooks.fitted(transition, fit)
            if self._is_slow:
                far = far_moves(self._path, others.positions, self._block)
                transition = Composition((transition, *far))
            if self._jumps:  # they were fitted to the modes, which the particles' fit would undo
                transition = Composition((transition, *map(self._test, self._jumps)))
            return at_beta((self._path, transition), scalar(beta))

        independent = None if self._is_slow else self._independent
        mover, is_local = tuned(independent or self._local), independent is None
        memory, made = Memory(_watched(particles)), 0
        while made < MOST_MOVES:
            count = max(made // 2, 1)
            carry = (*mover, scalar(count))
            carry, (particles, acceptance) = map_rows(
                self._runner, _move, carry, particles.positions
            )
            mover, made = carry[:2], made + count
            if not is_local and acceptance.mean() < _ENOUGH_ACCEPTANCE:
                mover, is_local = tuned(self._local), True
            if memory.has_faded(_watched(particles), made):
                break
            if made >= _PATIENCE and fit is not None and not self._is_slow:
                self._is_slow = is_local = True
                mover = tuned(self._local)
        return particles, made

    def fit(self, positions: Tensor, beta: float) -> Fit:
        """Fit a metric to the continuous coordinates of draws from the path at ``beta``."""
        size = len(self._columns)
        # Gradients pin down a Gaussian from few points.
        count = 200 + 4 * size if self._steep else 200 + 20 * size**2
        rows = positions[:: max(len(positions) // count, 1)]
        path = (self._steep or self._path)._replace(beta=scalar(beta))
        _, (log_densities, found) = map_rows(self._runner, _evaluate, path, rows)
        usable = log_densities.isfinite().numpy(force=True)
        x = rows.numpy(force=True)[usable][:, self._columns]
        gradients = found.numpy(force=True)[usable][:, self._columns] if self._steep else None
        fit = fit_particles(x, log_densities.numpy(force=True)[usable], gradients)
        return fit if size == positions.shape[1] else fit._replace(columns=self._columns)


class _Forgetful(NamedTuple):
    """Generalised HMC with fresh momentum: one particle's would bias the next, often its twin."""

    langevin: GeneralisedHMC

    def step(self, state: State) -> tuple[_Forgetful, State, Stats]:
        fresh = self.langevin._replace(momentum=torch.randn_like(self.langevin.momentum))
        langevin, state, stats = fresh.step(state)
        return _Forgetful(langevin), state, stats


def _move(
    carry: tuple[Path, Any, Tensor], position: Tensor
) -> tuple[Any, tuple[ParticleSet, Tensor]]:
    path, transition, count = carry
    transition, state, stats = repeat(count, advance, (transition, path(position), Stats()))
    moved = ParticleSet(state.position, state.values[:-1], state.values[-1])
    return (path, transition, count), (moved, stats.acceptance / stats.tests)


def _evaluate(path: Path, position: Tensor) -> tuple[Path, tuple[Tensor, Tensor]]:
    state = path(position)
    return path, (state.log_density, state.gradient)


def _watched(particles: ParticleSet) -> np.ndarray:
    rows = slice(None, None, max(len(particles.positions) // _ROWS_WATCHED, 1))
    return torch.column_stack([particles.positions[rows], particles.log_ratios[rows]]).numpy(
        force=True
    )
