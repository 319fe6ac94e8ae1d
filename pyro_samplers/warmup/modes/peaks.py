"""Optimises from many starts, and tells whether two of the results lie on the same peak."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...chains.evaluation import exploring
from ...chains.rows import map_rows
from ...chains.runner import Runner
from ...chains.state import ChainState
from ...compiler import mark_cold
from ...geometry import Metric, as_torch
from ...target import Target
from ...transitions import Block, Conditional, Density, scalar
from ...transitions.gibbs import given
from ...transitions.state import parts_of
from .. import constants
from ..differences import Differenced
from ..windows import estimate_of
from .lbfgs import maximise

_ROWS_PER_CALL = 256
_MOST_COLD_SIZE = 64  # beyond which optimised code repays its compiling
_CONVERGED = 0.1  # the squared whitened distance between two results of L-BFGS at one peak
_ALONG_A_SEGMENT = np.array([0.07, 0.29, 0.53, 0.81])  # uneven, as peaks may be evenly spaced


class Peaks(NamedTuple):
    """Where the optimiser stopped, with one row for each start."""

    positions: np.ndarray
    log_densities: np.ndarray
    is_stationary: np.ndarray  #: which it is not at a wall, at a kink or in a funnel's neck

    def rows(self, index: Any) -> Peaks:
        return Peaks(*[column[index] for column in self])

    def plus(self, other: Peaks) -> Peaks:
        return Peaks(*map(np.concatenate, zip(self, other, strict=True)))


class Optimiser(NamedTuple):
    """L-BFGS on a block of a density's coordinates. The others stay as each start has them."""

    runner: Runner
    density: Density
    block: Block
    metric: Metric
    has_gradient: bool = True  #: if not, differences stand in
    #: A value for each coordinate that is held still, and NaN for the others.
    held: np.ndarray | float = math.nan

    @staticmethod
    def of(runner: Runner, chain: ChainState) -> Optimiser:
        """The optimiser for the density that a chain explores, under the chain's mass matrix."""
        explorer, metric = chain.warmup.explorer, estimate_of(chain).metric
        return Optimiser(runner, explorer.density, explorer.block, metric, explorer.has_gradient)

    def maximise(self, starts: np.ndarray, evaluations: int = constants.EVALUATIONS) -> Peaks:
        like = self.runner.compiled.examples[0]
        metric = as_torch(self.metric, like.device)
        objective: Any = Conditional(self.density, self.block, like)
        if not self.has_gradient:
            objective = Differenced(objective, metric, scalar(constants.DIFFERENCE))
            evaluations //= 4  # as each takes one for every coordinate
        is_free = np.broadcast_to(np.isnan(self.held), starts.shape[1:])
        starts, is_free = np.where(is_free, starts, self.held), is_free[self.block.columns]
        carry = objective, metric, scalar(evaluations), like.new_tensor(is_free)
        with exploring():
            _, found = map_rows(
                self.runner, _maximise, carry, like.new_tensor(starts), _ROWS_PER_CALL
            )
        positions, log_densities, slopes = [column.numpy(force=True) for column in found]
        return Peaks(positions, log_densities, slopes < 1)

    def log_densities(self, positions: np.ndarray) -> np.ndarray:
        """Evaluate the rows, by code that is compiled already."""
        rows = positions.reshape(-1, positions.shape[-1])
        found = self._replace(held=math.nan).maximise(rows, 0)
        return found.log_densities.reshape(positions.shape[:-1])

    def is_on(self, peaks: Peaks, known: Peaks) -> np.ndarray:
        """Whether each is on a known peak: not far above it, and parted from it by no valley.

        A log-concave density has no valley, however far the optimiser is from converging.
        """
        shortfall = len(self.block.columns) / 2 * ~known.is_stationary  # as among kinks
        is_on = (
            peaks.log_densities < known.log_densities + shortfall + constants.NEGLIGIBLE_LOG_MASS
        )
        offsets = self.metric.whiten((peaks.positions - known.positions)[:, self.block.columns])
        if (is_apart := is_on & (np.square(offsets).sum(1) > _CONVERGED)).any():
            x, log_densities, _ = peaks.rows(is_apart)
            between = x + np.multiply.outer(_ALONG_A_SEGMENT, known.positions - x)
            is_discrete = self.runner.compiled.target.is_discrete.numpy(force=True)
            lowest = self.log_densities(np.where(is_discrete, between.round(), between)).min(0)
            ends = np.minimum(log_densities, known.log_densities)
            is_on[is_apart] = lowest >= ends - constants.VALLEY_DEPTH
        return is_on


def continuous_block(target: Target) -> Block:
    spans = target.unconstrained.spans
    return Block.of(spans, [name for name in spans if name not in target.discrete])


def _maximise(carry: Any, start: Tensor) -> tuple[Any, tuple[Tensor, ...]]:
    if len(start) <= _MOST_COLD_SIZE:
        mark_cold()
    density, metric, *settings = given(carry, start)
    block = next(parts_of(density, Conditional)).block
    peak, *rest = maximise(density, metric, block.take(start), *settings)
    return carry, (block.put(start, peak), *rest)
