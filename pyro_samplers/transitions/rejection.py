"""Rejection sampling (von Neumann, 1951), and a search for its bound."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler import repeat
from .independent import Importance, Weighted
from .state import ONE, ZERO, State, Stats, select


class AcceptReject(NamedTuple):
    """Draw x ~ q until u ≤ f(x) / (M q(x)). After a failure it stands still."""

    importance: Importance
    log_bound: Tensor
    slack: Tensor  #: how far rounding may lift a log weight above the bound
    budget: Tensor  #: tries for one draw
    tries: Tensor = ZERO
    accepted: Tensor = ZERO
    chances: Tensor = ZERO  #: the sum of the tries' acceptance probabilities
    excess: Tensor = ZERO  #: the most by which a log weight was above the bound
    starved: Tensor = ZERO

    def step(self, state: State) -> tuple[AcceptReject, State, Stats]:
        def attempt(last: _Attempt) -> _Attempt:
            candidate, log_weight = self.importance.draw()
            excess = log_weight - self.log_bound
            chance = excess.exp()
            kept = torch.rand_like(chance) < chance
            return _Attempt(candidate, kept, excess, last.tries + 1, last.chances + chance)

        sound = (self.excess <= self.slack) & (self.starved == 0)
        untried = _Attempt(state, ZERO > 0, ZERO, ZERO, ZERO)
        last = repeat(self.budget * sound, attempt, untried, until=lambda last: last.kept)
        # A weight above the bound is always kept, so none goes unseen.
        moved = self._replace(
            tries=self.tries + last.tries,
            accepted=self.accepted + last.kept,
            chances=self.chances + last.chances,
            excess=self.excess.maximum(last.excess),
            starved=self.starved + (sound & ~last.kept),
        )
        stats = Stats(last.tries, last.kept.double(), last.tries)
        return moved, select(last.kept, last.state, state), stats


class _Attempt(NamedTuple):
    state: State
    kept: Tensor
    excess: Tensor
    tries: Tensor
    chances: Tensor


class Ascent(NamedTuple):
    """Random search for the greatest weight, among points with a log density above ``floor``."""

    importance: Importance
    scale: Tensor
    is_discrete: Tensor
    floor: Tensor
    steps: Tensor


def ascend(ascent: Ascent, start: Tensor) -> tuple[Ascent, Weighted]:
    """Climb the importance weight from ``start`` by random search.

    It needs no gradient, so it also finds a maximum at a wall.
    """

    def attempt(carry: tuple[Weighted, Tensor]) -> tuple[Weighted, Tensor]:
        best, length = carry
        # Most steps follow the rule of one success in five. The others may leave a local maximum.
        is_leap = torch.rand_like(length) < 0.2
        step = torch.where(is_leap, 1.0, length) * ascent.scale * torch.randn_like(start)
        step = torch.where(ascent.is_discrete, step.round(), step)
        found = ascent.importance.at(best.state.position + step)
        better = (found.log_weight > best.log_weight) & (found.state.log_density > ascent.floor)
        length = torch.where(is_leap, length, length * torch.where(better, 1.3, 1.3**-0.25))
        return select(better, found, best), torch.where(is_leap & better, 1.0, length)

    return ascent, repeat(ascent.steps, attempt, (ascent.importance.at(start), ONE))[0]
