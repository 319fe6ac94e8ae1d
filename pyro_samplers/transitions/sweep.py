"""Gibbs updates of single coordinates, each over a window of candidate values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import repeat, scan_rows, when
from .compose import Composition, Repeated
from .moves import Block
from .state import (
    NEVER,
    ONE,
    ZERO,
    Density,
    State,
    Stats,
    Terms,
    acceptance_of,
    advance,
    choose,
    scalar,
)
from .windows import Whole, Window

# What rounding may add to a log ratio, and more for each unit of log density. Enough for float32.
_ROUNDING, _RELATIVE_ROUNDING = 0.01, 1e-6


class Groups(NamedTuple):
    """Sets of coordinates of which no two share a term of the log density."""

    terms: Terms
    number: Tensor
    membership: Tensor  # each coordinate's group, or -1
    owners: Tensor  # for each group and term, the member that it depends on, or one past the last


class Sweep(NamedTuple):
    """A Gibbs sweep over a block's coordinates: a group at a time, then the rest one by one."""

    density: Density
    block: Block
    window: Window
    groups: Groups | None
    order: Tensor  # of the coordinates, beginning with those in no group
    singles: Tensor  # how many those are
    row: int  # coordinates in a row of this length keep their sum
    misses: Tensor = ZERO  # group updates that showed the members not to be independent

    @property
    def is_one_draw(self) -> bool:
        """Whether the whole block comes from its joint conditional."""
        updates = self.singles + (self.groups.number if self.groups else 0)
        return isinstance(self.window, Whole) and bool(updates == 1)

    @property
    def cost(self) -> Tensor:
        """The evaluations that one sweep takes."""
        alone = self.singles * (self.window.size - 1)
        return alone + self.groups.number * (self.window.size + 1) if self.groups else alone

    def step(self, state: State) -> tuple[Sweep, State, Stats]:
        before = self.block.take(state.position)
        place, spacing = self.window.draw(before)
        misses = self.misses
        if (groups := self.groups) is not None:

            def each_group(carry: tuple[Tensor, State, Tensor]) -> tuple[Tensor, State, Tensor]:
                group, state, misses = carry
                state, missed = self._update_group(groups, group, state, place, spacing)
                return group + 1, state, misses + missed

            _, state, misses = repeat(groups.number, each_group, (ZERO, state, misses))

        def each_single(carry: tuple[Tensor, State]) -> tuple[Tensor, State]:
            index = self.order[carry[0].long()[None]]
            return carry[0] + 1, self._update_one(index, carry[1], place[index], spacing[index])

        _, state = repeat(self.singles, each_single, (ZERO, state))
        window = self.window.updated((self.block.take(state.position) != before).double())
        return self._replace(window=window, misses=misses), state, Stats(ONE, ONE, self.cost)

    def tuned(self, trace: Any) -> Sweep:
        if self.groups is None or not self.misses:
            return self
        alone = self.groups._replace(number=ZERO)
        return self._replace(groups=alone, singles=scalar(len(self.order)))

    def _update_one(self, index: Tensor, state: State, place: Tensor, spacing: Tensor) -> State:
        """Draw one coordinate among the candidates of its window.

        Each candidate replaces the pick with its share of the density so far.
        """
        current = self.block.take(state.position)
        coordinates = torch.arange(len(current), device=current.device)
        direction = (coordinates == index).double()
        if self.row > 1:
            ahead = 1 + ((self.row - 1) * torch.rand_like(place)).floor()
            partner = index - index % self.row + (index + ahead) % self.row
            direction = direction - (coordinates == partner).double()

        def log_mass_of(candidate: State, offset: Tensor) -> Tensor:
            value = (current[index] + offset * spacing)[0]
            return candidate.log_density + self.window.log_weight(value)

        def add_candidate(carry: tuple[Tensor, State, Tensor]) -> tuple[Tensor, State, Tensor]:
            count, pick, log_total = carry
            offset = count + (count >= place) - place  # passes over the current value
            moved = self.block.put(state.position, current + offset * spacing * direction)
            candidate = self.density(moved)
            log_mass = log_mass_of(candidate, offset)
            log_total = torch.logaddexp(log_total, log_mass)
            share = acceptance_of(log_mass - log_total)
            return count + 1, choose(share, candidate, pick), log_total

        start = ZERO, state, log_mass_of(state, ZERO)
        return repeat(self.window.size - 1, add_candidate, start)[1]

    def _update_group(
        self, groups: Groups, group: Tensor, state: State, place: Tensor, spacing: Tensor
    ) -> tuple[State, Tensor]:
        """Draw all members at once, from one evaluation of the terms for each candidate.

        The draw is then put to a Metropolis test. That always passes if the members are
        independent, and keeps the chain exact if they are not.
        """
        size, members = self.window.size, groups.membership == group
        owners, spacing = groups.owners[group.long()[None]][0], spacing * members
        current = self.block.take(state.position)
        first = current - place * spacing

        def at(candidate: Tensor) -> Tensor:
            return self.block.put(state.position, current + (candidate - place) * spacing)

        def table_row(_: None, candidate: Tensor) -> tuple[None, Tensor]:
            terms = groups.terms(at(candidate))
            sums = first.new_zeros(len(first) + 1).index_add(0, owners, terms)[:-1]
            return None, torch.where(sums < math.inf, sums, -math.inf)

        candidates = torch.arange(size, dtype=torch.float64, device=first.device)[:, None]
        _, table = scan_rows(table_row, None, candidates[:, 0])
        weighted = table + self.window.log_weight(first + candidates * spacing)
        masses = (weighted - weighted.amax(0)).exp().cumsum(0)
        pick = (torch.rand_like(first) * masses[-1] >= masses[:-1]).sum(0).double()
        proposed = self.density(at(pick))
        picked, left = (torch.where(candidates == k, table, 0.0).sum(0) for k in (pick, place))
        log_ratio = proposed.log_density - state.log_density - (picked - left).sum()
        missed = ~(log_ratio.abs() < _ROUNDING + _RELATIVE_ROUNDING * state.log_density.abs())
        return choose(acceptance_of(log_ratio), proposed, state), missed


class PlateSweep(NamedTuple):
    """Now and then a sweep, and walks along the few directions in which elements move slowly."""

    sweep: Sweep
    walks: Repeated
    budget: Tensor = NEVER  #: the evaluations that a step may take on average

    def step(self, state: State) -> tuple[PlateSweep, State, Stats]:
        cost = self.sweep.cost + self.walks.times
        is_due = torch.rand_like(state.log_density) * cost < self.budget
        both: Any = Composition((self.sweep, self.walks))
        both, state, stats = when(is_due, advance, (both, state, Stats()))
        sweep, walks = both.parts
        return PlateSweep(sweep, walks, self.budget), state, stats
