"""A sweep of the plates between the transitions of a kernel that uses no gradient."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler import repeat, when
from .metropolis import Metropolis
from .state import State, Stats, Transition, advance
from .sweep import Sweep


class PlateSweep(NamedTuple):
    """A sweep, and then walks along the few directions in which single elements move slowly."""

    sweep: Sweep
    walk: Metropolis
    walks: Tensor

    def step(self, state: State) -> tuple[PlateSweep, State, Stats]:
        sweep, state, stats = self.sweep.step(state)
        walk, state, stats = repeat(self.walks, advance, (self.walk, state, stats))
        return PlateSweep(sweep, walk, self.walks), state, stats


class Supplemented(NamedTuple):
    """A kernel's own transition and now and then a plate sweep, which reports only its cost."""

    own: Transition
    plates: PlateSweep
    budget: Tensor  # the mean evaluations that it may add to a transition

    def step(self, state: State) -> tuple[Supplemented, State, Stats]:
        own, state, stats = self.own.step(state)
        cost = self.plates.sweep.cost + self.plates.walks
        is_due = torch.rand_like(state.log_density) * cost < self.budget
        plates, state, aside = when(is_due, advance, (self.plates, state, Stats()))
        stats = stats.plus(Stats(evaluations=aside.evaluations))
        return Supplemented(own, plates, self.budget), state, stats
