"""Sequential Monte Carlo along a tempering path (Del Moral, Doucet and Jasra, JRSS B 68, 2006)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pyro.infer.autoguide.initialization import init_to_uniform
from torch import Tensor

from .. import options
from ..chains.rows import joined
from ..compiler import map_leaves
from ..kernels import Plan
from ..kernels.weighing import Weighing
from ..proposals import Fitted, Prior
from ..proposals.combine import independent_proposal
from ..target import ModelError, listed
from ..target.dtypes import DrawDtypes
from ..target.program import Program
from ..warmup.modes.search import Basin
from .backend import check_particles, described, nothing_drawn, on_best_backend
from .bridge import bridge
from .coverage import Coverage
from .mixtures import core_of, covering_proposals, mixture_of
from .moves import MOST_MOVES, Moves, ParticleSet
from .result import Particles, particle_sites
from .weights import ancestors, ancestors_by_island, effective_size

_ISLANDS = 16
_MOST_STAGES = 1000
_MOST_FRESH_DRAWS = 8  # for each particle, in bridge sampling
_MOST_DISAGREEMENT = 5.0  # in standard errors
_MOST_ERROR = 0.35  # in the log evidence; at this, only a third of the islands count


def smc(
    model: Callable[..., Any],
    *args: Any,
    num_particles: int = 4000,
    proposal: Any = None,
    target_ess: float = 0.6,
    backend: str = "auto",
    init_strategy: Callable[..., Any] = init_to_uniform,
    **kwargs: Any,
) -> Particles:
    """Reweigh, resample and move particles along prior · likelihood^β, from β = 0 to 1.

    The particles live on 16 islands, which are resampled apart. How far those disagree gives the
    standard errors, and a ``SamplingWarning`` if it is too far. Bridge sampling at the end checks
    ``log_evidence`` and sharpens it. If the path loses a mode, it starts again from all that a
    search finds. The model is called as ``model(*args, **kwargs)``; ``backend`` and
    ``init_strategy`` are as for the kernels.

    Args:
        num_particles: At least 128.
        proposal: Where to start instead of the prior, as for ``importance_sample``. A model with an
            improper prior needs one, such as ``Fitted()``.
        target_ess: The share of the effective sample size that each rise in β keeps.
    """
    count = options.count("num_particles", num_particles, least=8 * _ISLANDS)
    share = options.probability("target_ess", target_ess)
    start = Prior() if proposal is None else independent_proposal(proposal, "smc")
    program = Program(model, args, kwargs)

    def work(plan: Plan) -> tuple[Particles, list[str]]:
        from_prior = isinstance(start, Prior)
        if plan.target.discrete and not from_prior:
            raise ValueError(
                f"With the discrete {listed(plan.target.discrete)}, smc must start from the prior. "
                "Leave out proposal."
            )
        weighing = Weighing(plan, start, Fitted())
        population = _Population(plan, weighing, from_prior, count)
        result, coverage = population.tempered(program, share), population.coverage()
        warnings, modes = population.warnings(result, coverage), coverage.modes
        if len(modes) > 1 and (warnings or coverage.may_slight_a_mode()):
            # A narrow mode has almost no mass at small β, so the path starts again from the modes.
            fits = [mode.as_mode(weighing.runner) for mode in modes]
            cores = [core_of(weighing.runner, mode) for mode in modes]
            weighing = mixture_of(plan, weighing, covering_proposals(fits, cores, plan.example))
            population = _Population(plan, weighing, False, count)
            result = population.tempered(program, share)
            warnings = population.warnings(result, population.coverage(modes))
        return (result, warnings) if warnings else population.sharpened(result)

    return on_best_backend(program, work, backend, init_strategy)


class _Population:
    """The particles of a run. Each island's weight is its own estimate of the evidence."""

    def __init__(self, plan: Plan, weighing: Weighing, from_prior: bool, count: int) -> None:
        self._plan, self._weighing, self._from_prior = plan, weighing, from_prior
        states, log_ratios = weighing.draw(count)
        if log_ratios.max() == -math.inf:
            raise nothing_drawn(count)
        self._particles = ParticleSet(states.position, states.values, log_ratios)
        self._moves = Moves(
            plan, weighing.runner, None if self._from_prior else weighing.importance
        )
        self._log_weights = torch.zeros_like(log_ratios)
        self._islands = torch.arange(count, device=log_ratios.device) * _ISLANDS // count
        middle = int((self._islands < _ISLANDS // 2).sum())
        self._halves = slice(middle), slice(middle, None)
        self._betas, self._moves_made = [0.0], list[int]()
        self._least_variance = 0.0  # that of perfect moves

    def tempered(self, program: Program, share: float) -> Particles:
        while self._reweigh(share) < 1:
            self._renew()
        return self._result(program)

    def _reweigh(self, share: float) -> float:
        """Raise β as far as ``share`` allows, and return it."""
        if len(self._betas) > _MOST_STAGES:
            raise ModelError(
                f"smc reached only β = {self._betas[-1]:.3g} in {_MOST_STAGES} stages. Check that "
                "the likelihood is bounded, lower target_ess, or start from proposal=Fitted()."
            )
        log_ratios, left = self._particles.log_ratios, 1 - self._betas[-1]
        rise = _longest_rise(log_ratios[log_ratios > -math.inf], left, share)
        self._log_weights = self._log_weights + rise * log_ratios
        self._least_variance += 1 / effective_size(rise * log_ratios) - 1 / len(log_ratios)
        self._betas.append(1.0 if rise == left else self._betas[-1] + rise)
        return self._betas[-1]

    def _renew(self) -> None:
        """Resample within the islands, and move each half by transitions fitted to the other."""
        rows, levels = ancestors_by_island(self._log_weights, self._islands)
        self._log_weights = levels[self._islands]
        left, right = (self._rows(rows[half]) for half in self._halves)
        left, made_left = self._moves.mix(left, right, self._betas[-1])
        right, made_right = self._moves.mix(right, left, self._betas[-1])
        self._particles = joined([left, right])
        self._moves_made.append(max(made_left, made_right))

    def _rows(self, rows: Tensor) -> ParticleSet:
        return map_leaves(lambda leaf: leaf[rows], self._particles)

    def _result(self, program: Program) -> Particles:
        compiled = self._plan.compiled
        check_particles(compiled, self._particles.positions, self._log_weights)
        dtypes = DrawDtypes(compiled.target.constrained, compiled.target.discrete)
        sites = particle_sites(compiled.target, dtypes, self._particles.values, self._log_weights)
        stages = {"inverse temperatures": self._betas, "moves": self._moves_made}
        result = Particles(
            {name: values.contiguous() for name, values in sites.items()},
            self._log_weights,
            described(self._plan, "smc") | stages,
            program,
            self._islands,
        )
        return replace(result, known_error=max(result.log_evidence_se, self._least_variance**0.5))

    def sharpened(self, result: Particles) -> tuple[Particles, list[str]]:
        """Estimate the evidence again by bridge sampling, and keep that if its error is less."""
        halves = self._halves
        shares = [float(result.weights[half].sum()) for half in halves]
        if self._plan.target.discrete or not min(shares) > 0:
            return result, []
        positions, parts = self._particles.positions, []
        # A fresh draw tells about as much as a particle, which costs an evaluation for each move.
        ratio = min(1 + sum(self._moves_made) // 2, _MOST_FRESH_DRAWS)
        for own, other, share in zip(halves, halves[::-1], shares, strict=True):
            count = len(positions[own])
            draws = positions[other][ancestors(self._log_weights[other], count, "systematic")]
            weighing = self._weighing.fitted_to(self._moves.fit(draws, 1.0))
            chunks = weighing.draw_in_chunks(ratio * count)
            fresh = torch.cat([chunk.log_weight for chunk in chunks])
            at_particles = weighing.at(positions[own]).log_weight
            parts.append((at_particles, fresh, torch.full_like(fresh, share / len(fresh))))
        log_evidence, error = bridge(result, *joined(parts))
        shift = log_evidence - result.log_evidence
        if abs(shift) > _MOST_DISAGREEMENT * math.hypot(error, result.log_evidence_se):
            return result, [
                f"Bridge sampling gives a log evidence of {log_evidence:.2f}, and tempering "
                f"{result.log_evidence:.2f}: the particles have not mixed. Use more of them."
            ]
        if error < result.log_evidence_se:
            result = replace(result, log_weights=result.log_weights + shift, known_error=error)
        return result, []

    def coverage(self, modes: list[Basin] | None = None) -> Coverage:
        return Coverage(
            self._plan, self._weighing, self._particles.positions, self._log_weights, modes
        )

    def warnings(self, result: Particles, coverage: Coverage) -> list[str]:
        found = []
        if result.log_evidence_se > _MOST_ERROR:
            found.append(
                f"The islands disagree: log_evidence has a standard error of at least "
                f"{result.log_evidence_se:.2f}, and few particles carry the weight. Use more."
            )
        if max(self._moves_made, default=0) >= MOST_MOVES:
            found.append(
                f"At some stage {MOST_MOVES} moves did not mix the particles, so the errors may be "
                "too small. Reparameterise the model."
            )
        if not self._from_prior:
            found += coverage.gaps(too_heavy=math.inf)
        return found or coverage.missed_modes()


def _longest_rise(log_ratios: Tensor, left: float, share: float) -> float:
    """Find the rise in β that keeps a share of the ESS, by bisection on its logarithm."""
    wanted = share * len(log_ratios)
    log_ratios = log_ratios - log_ratios.max()
    if effective_size(left * log_ratios) >= wanted:
        return left
    low, high = -math.log(-float(log_ratios.min())) + math.log(-math.log(share) / 2), math.log(left)
    while high - low > 0.02:
        middle = (low + high) / 2
        if effective_size(math.exp(middle) * log_ratios) >= wanted:
            low = middle
        else:
            high = middle
    return min(math.exp(low), left)
