"""Iterated sampling-importance-resampling (Andrieu, Lee and Vihola, Bernoulli 24, 2018)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import repeat
from .moves import Move
from .state import (
    ONE,
    Density,
    State,
    Stats,
    Transition,
    acceptance_of,
    advance,
    choose,
    parts_of,
    scalar,
)

_Pool = tuple[State, Tensor, Tensor, Tensor]


class Resampling(NamedTuple):
    """Draw x₁, ..., xₙ ~ q, and move from x₀ to xᵢ with probability wᵢ / (w₀ + ... + wₙ).

    The weights are wᵢ = p(xᵢ) / q(xᵢ).
    Each candidate replaces the pick with its share of the weight so far, so none is stored.
    """

    density: Density
    move: Move  # independent of the current point
    candidates: Tensor

    def log_weight(self, state: State) -> Tensor:
        log_weight = state.log_density - self.move.log_density(state, state)
        return torch.where(log_weight.isnan(), -math.inf, log_weight)

    def step(self, state: State) -> tuple[Resampling, State, Stats]:
        def add_candidate(pool: _Pool) -> _Pool:
            pick, log_total, stay, squares = pool
            candidate = self.density(self.move.propose(state))
            log_weight = self.log_weight(candidate)
            log_total = torch.logaddexp(log_total, log_weight)
            share = acceptance_of(log_weight - log_total)
            squares = squares * (1 - share) ** 2 + share**2
            return choose(share, candidate, pick), log_total, stay * (1 - share), squares

        pool = state, self.log_weight(state), ONE, ONE
        pick, _, stay, squares = repeat(self.candidates, add_candidate, pool)
        stats = Stats(ONE, 1 - stay, self.candidates, resamplings=ONE, weight_ess=1 / squares)
        return self, pick, stats


class Interleaved(NamedTuple):
    """A transition that resamples once and then makes some local moves."""

    resampling: Any
    local: Transition
    moves: Tensor
    learns: bool

    def step(self, state: State) -> tuple[Interleaved, State, Stats]:
        resampling, state, stats = self.resampling.step(state)
        local, state, stats = repeat(self.moves, advance, (self.local, state, stats))
        return self._replace(resampling=resampling, local=local), state, stats

    def tuned(self, trace: Any) -> Interleaved:
        """Set the number of local moves: from one for even weights to three for each candidate."""
        if not self.learns:
            return self
        candidates = next(parts_of(self.resampling, Resampling)).candidates.item()
        evenness = (trace.stats.weight_ess.sum() / trace.stats.resamplings.sum() - 1) / candidates
        return self._replace(moves=scalar(max(1, round(3 * candidates * (1 - evenness) ** 3))))
