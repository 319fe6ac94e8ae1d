"""Moves that bring a particle back from any distance in a few steps.

Steps of one length take a time that grows as the square of the distance, and under heavy tails
some particles are thousands of steps out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..transitions import Block, Density, Metropolis, State, Transition, scalar
from ..transitions.compose import Repeated, draw_index

_LEVELS = np.linspace(0, 1, 17)[1:-1]
_MOST_REDRAWN = 32  # coordinates in one sweep, so that it costs no more than a Langevin move


class Redraw(NamedTuple):
    """One coordinate after another, from Cauchy distributions at the particles' quantiles."""

    columns: Tensor
    centres: Tensor  #: a row for each of the columns
    widths: Tensor
    turn: Tensor

    @staticmethod
    def around(positions: Tensor, block: Block) -> Redraw:
        quantiles = np.quantile(positions.numpy(force=True)[:, block.columns], _LEVELS, axis=0).T
        widths = np.maximum(np.gradient(quantiles, axis=1), 1e-100)
        columns = torch.as_tensor(block.columns, device=positions.device)
        centres = positions.new_tensor(quantiles)
        return Redraw(columns, centres, centres.new_tensor(widths), columns.new_zeros(1))

    def propose(self, state: State) -> Tensor:
        x, centres, widths = state.position, self.centres[self.turn][0], self.widths[self.turn][0]
        part = draw_index(torch.full_like(centres, 1 / len(centres)), state.log_density)[None]
        value = centres[part] + widths[part] * torch.empty_like(x[:1]).cauchy_()
        is_redrawn = torch.arange(len(x), device=x.device) == self.columns[self.turn]
        return torch.where(is_redrawn, value, x)

    def log_density(self, proposed: State, current: State) -> Tensor:
        offsets = proposed.position[self.columns[self.turn]] - self.centres[self.turn]
        widths = self.widths[self.turn]
        return (widths / (widths.square() + offsets.square())).sum().log()

    def updated(self, acceptance: Tensor) -> Redraw:
        return self._replace(turn=(self.turn + 1) % len(self.columns))


class Rescale(NamedTuple):
    """A random walk in the logarithm of the distance, for tails that the coordinates share."""

    block: Block
    centre: Tensor

    def propose(self, state: State) -> Tensor:
        factor = torch.randn_like(state.log_density).exp()
        return self.block.put(state.position, self.centre + factor * self._offset(state))

    def log_density(self, proposed: State, current: State) -> Tensor:
        return -len(self.centre) * self._offset(proposed).abs().sum().log()

    def updated(self, acceptance: Tensor) -> Rescale:
        return self

    def _offset(self, state: State) -> Tensor:
        return self.block.take(state.position) - self.centre


def far_moves(density: Density, positions: Tensor, block: Block) -> tuple[Transition, ...]:
    """Build the moves that leave the tails quickly, fitted to ``positions``."""
    redraw = Redraw.around(positions, block)
    rescale = Rescale(block, redraw.centres[:, len(_LEVELS) // 2])
    times = scalar(min(len(redraw.columns), _MOST_REDRAWN))
    return Repeated(Metropolis(density, redraw), times), Metropolis(density, rescale)
