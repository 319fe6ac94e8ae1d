"""A sweep of continuous sites, in which conditionally independent elements move at once."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..chains.compiled_model import CompiledModel
from ..geometry import Fit
from ..transitions import Block, Metropolis, StepSize
from ..transitions.moves import SubspaceMove
from ..transitions.plates import PlateSweep
from ..transitions.windows import Continuous
from .discrete import grouped_sweep
from .independence import Probe, find_groups

_DIRECTIONS = 8
_SPACING = 2.0  # of a window's candidates to begin with, in conditional standard deviations


def plate_sweep(
    compiled: CompiledModel, block: Block, fit: Fit, position: Tensor
) -> PlateSweep | None:
    """Build a sweep of the block that ``fit`` covers, if most of it is in independent groups."""
    # The variance of the gradient is the mean curvature, which is about a conditional's precision.
    scale = 1 / np.maximum(fit.gradients.std(0), 1 / fit.metric.scale)
    spans, columns = compiled.target.unconstrained.spans.values(), block.columns
    sites = [np.arange(*np.searchsorted(columns, [span.start, span.stop])) for span in spans]
    largest_first = sorted(filter(len, sites), key=len, reverse=True)
    groups = find_groups(_probe(compiled, block, fit, scale, position), largest_first)
    if (groups[0] < 0).mean() > 0.5:
        return None
    start = position.new_tensor(_SPACING * scale)
    window = Continuous.learning(start, start, unit_share=0.0)
    sweep = grouped_sweep(compiled, block, window, *groups)
    directions = position.new_tensor(_slow_directions(fit, scale))
    epsilon = StepSize.seeking(2.38 / math.sqrt(len(directions)), 0.25)
    walk = Metropolis(compiled.density, SubspaceMove(block, directions, epsilon))
    return PlateSweep(sweep, walk, walks=sweep.cost)


def _probe(
    compiled: CompiledModel, block: Block, fit: Fit, scale: np.ndarray, position: Tensor
) -> Probe:
    """Try values near warm-up's draws, since far from those a term may be flat or infinite."""
    random, size = np.random.default_rng(0), len(scale)

    def context() -> Callable[[np.ndarray], np.ndarray]:
        draw, step = random.choice(fit.positions), scale * random.normal(size=size)
        return lambda values: compiled.terms(
            block.put(position, position.new_tensor(draw + values * step))
        ).numpy(force=True)

    return Probe(context, np.zeros(size), np.full(size, 2), random)


def _slow_directions(fit: Fit, scale: np.ndarray) -> np.ndarray:
    """The draws' principal axes in units of the conditional ``scale``, which a sweep is slow along.

    Each is a row, one standard deviation long.
    """
    draws = (fit.positions - fit.positions.mean(0)) / scale
    _, lengths, axes = np.linalg.svd(draws, full_matrices=False)
    return (lengths[:, None] * axes * scale)[:_DIRECTIONS] / math.sqrt(len(draws))
