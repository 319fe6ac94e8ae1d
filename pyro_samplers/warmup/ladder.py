"""The hot end of a tempering ladder, and the spacing of its temperatures."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..compiler import map_leaves
from ..geometry import Dense, Diagonal, Metric, as_torch
from ..target import Target
from ..transitions import Density, Metropolis, StepSize
from ..transitions.modes import LabelledJump, Mode, ModeJump
from ..transitions.state import ZERO
from ..transitions.tempering import Ladder, Reference
from .modes.peaks import continuous_block

_LENGTHS = (8, 16, 32, 64)  # few, because each is compiled apart
_WIDENING = 8.0, 30.0  # of a mode, at least and at most; a vaguer prior wastes replicas
_FLAT = 1e9  # a scale on which a Gaussian is uniform over any finite support


def raised(
    parts: Ladder,
    target: Target,
    position: Tensor,
    modes: Sequence[Mode],
    spread: np.ndarray,
    length: int | None,
) -> Ladder:
    """A ladder with every replica at ``position``, spaced as if the first mode were all there is.

    ``parts`` has the kernel, density and sweeps. ``spread`` is how far each coordinate may range.
    """
    state, size = parts.density(position), len(position)
    centre, axes, widths = _covering(target, modes, spread)
    betas = _gaussian_betas(widths, length)
    ones, has_gradient = position.new_ones(len(betas) - 1), len(state.gradient) > 0
    guess = size**-0.25 if has_gradient else 2 * size**-0.5
    epsilon = StepSize.seeking(guess, target=0.7 if has_gradient else 0.3, ceiling=10.0)
    reference = Reference(
        position.new_tensor(centre),
        as_torch(axes, position.device),
        position.new_tensor(widths),
        None if target.is_discrete.all() else (~target.is_discrete).double(),
    )
    return parts._replace(
        jump=_jump(parts.density, target, modes, position),
        reference=reference,
        betas=position.new_tensor(betas),
        replicas=map_leaves(lambda leaf: torch.stack([leaf] * len(ones)), state),
        epsilons=map_leaves(ones.mul, epsilon),
        swaps=torch.zeros_like(ones),
        passes=ZERO,
    )


def respaced(ladder: Ladder) -> Ladder:
    """Give each pair the same rate of refused swaps, and forget the rates."""
    betas, refusals = ladder.betas.numpy(force=True), 1.01 - ladder.swap_rates.numpy(force=True)
    barrier = np.concatenate([[0], refusals.cumsum()])
    floor = betas[-2]  # above it, log β is the natural scale
    heights = np.interp(np.linspace(0, barrier[-1], len(betas)), barrier, np.log(betas + floor))
    betas = np.array([1, *(np.exp(heights[1:-1]) - floor), 0])
    return ladder._replace(betas=ladder.betas.new_tensor(betas)).frozen()


def _jump(
    density: Density, target: Target, modes: Sequence[Mode], like: Tensor
) -> Metropolis | None:
    if target.is_discrete.all():
        return None
    if target.discrete:
        return Metropolis(density, LabelledJump.among(modes, continuous_block(target), like))
    return Metropolis(density, ModeJump.among(modes, like))


def _covering(
    target: Target, modes: Sequence[Mode], spread: np.ndarray
) -> tuple[np.ndarray, Metric, np.ndarray]:
    """A Gaussian around all the modes, on axes along which it and the first are both diagonal."""
    centres, metrics = np.stack([mode.centre for mode in modes]), [mode.metric for mode in modes]
    if target.discrete:
        least = target.is_discrete.numpy(force=True) + 1e-100
        centres = np.stack([mode.draws.mean(0) for mode in modes])
        metrics = [Diagonal(np.maximum(mode.draws.std(0), least)) for mode in modes]
    scale = np.max([metric.scale for metric in metrics], axis=0)
    centre, first = (centres.min(0) + centres.max(0)) / 2, metrics[0]
    width = np.ptp(centres, axis=0) / 2 + scale * np.clip(spread / scale, *_WIDENING)
    if isinstance(first, Dense):
        _, widths, rotation = np.linalg.svd(first.whiten(np.diag(width)))
        return centre, Dense.of(first.factor @ rotation.T), widths
    scale, widths = first.scale.copy(), width / first.scale
    for name, lattice in target.discrete.items():
        if lattice.size is not None and not lattice.may_grow:
            span = target.unconstrained.spans[name]
            scale[span], widths[span] = _FLAT, max(lattice.size, 2)
    return centre, Diagonal(scale), widths


def _gaussian_betas(widths: np.ndarray, length: int | None) -> np.ndarray:
    """Equal steps of ∫ sd(log p/q) dβ / √π, which counts the swaps refused along the ladder."""
    grid = np.append(np.geomspace(1, 0.01 * widths.max() ** -2, 200), 0)
    middles, precisions = (grid[1:, None] + grid[:-1, None]) / 2, widths**-2.0
    ratios = (1 - precisions) / (middles + (1 - middles) * precisions)
    refusals = -np.diff(grid) * np.sqrt(np.square(ratios).sum(1) / math.tau)
    barrier = np.concatenate([[0], refusals.cumsum()])
    length = length or next((n for n in _LENGTHS if n >= 1.5 * barrier[-1] + 4), _LENGTHS[-1])
    return np.interp(np.linspace(0, barrier[-1], length), barrier, grid)
