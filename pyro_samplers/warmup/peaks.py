"""What every search for modes shares: an optimiser for many starts, and tests of sameness."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..chains.rows import map_rows
from ..chains.runner import Runner
from ..geometry import Metric, as_torch
from ..target import Target
from ..transitions import Block, Conditional, Density, scalar
from ..transitions.state import parts_of
from ..transitions.within import given
from .differences import Differenced
from .lbfgs import maximise

_ROWS_PER_CALL = 256


class Peaks(NamedTuple):
    """Where the optimiser stopped, with one row for each start."""

    positions: np.ndarray
    log_densities: np.ndarray
    has_converged: np.ndarray


def maximise_from(
    runner: Runner,
    density: Density,
    metric: Metric,
    starts: np.ndarray,
    evaluations: int,
    difference: float | None = None,
) -> Peaks:
    """Run L-BFGS from each start. Discrete coordinates stand still.

    ``difference`` is the step, in the metric's units, that stands in for a missing gradient.
    It is None if the density has its own.
    """
    like = runner.compiled.examples[0]
    metric = as_torch(metric, like.device)
    objective: Any = Conditional(density, continuous_block(runner.compiled.target), like)
    if difference is not None:
        objective = Differenced(objective, metric, scalar(difference))
    carry = objective, metric, scalar(evaluations)
    found = map_rows(runner, _maximise_one, carry, like.new_tensor(starts), _ROWS_PER_CALL)[1]
    return Peaks(*[column.numpy(force=True) for column in found])


def is_same_peak(positions: np.ndarray, peak: np.ndarray, metric: Metric) -> np.ndarray:
    """Whether each position is much nearer to the peak than a typical draw of its mode is."""
    return _squared_distances(positions, peak, metric) < 1 + len(peak) / 4


def is_within_mode(positions: np.ndarray, centre: np.ndarray, metric: Metric) -> np.ndarray:
    """Whether each position could be a draw of the mode, allowing for a poor fit."""
    return _squared_distances(positions, centre, metric) < 16 + 4 * len(centre)


def continuous_block(target: Target) -> Block:
    spans = target.unconstrained.spans
    return Block.of(spans, [name for name in spans if name not in target.discrete])


def _squared_distances(positions: np.ndarray, centre: np.ndarray, metric: Metric) -> np.ndarray:
    return np.square(metric.whiten(positions - centre)).sum(-1)


def _maximise_one(carry: Any, start: Tensor) -> tuple[Any, tuple[Tensor, ...]]:
    density, metric, evaluations = given(carry, start)
    block = next(parts_of(density, Conditional)).block
    peak, *rest = maximise(density, metric, block.take(start), evaluations)
    return carry, (block.put(start, peak), *rest)
