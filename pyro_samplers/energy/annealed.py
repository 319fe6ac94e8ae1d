"""Annealed Langevin dynamics (Song and Ermon, arXiv:1907.05600)."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import options
from ..geometry import Diagonal
from ..transitions import State, UnadjustedLangevin, scalar
from ..transitions.state import ONE, ZERO
from .networks import Network, as_batch, checked, evaluating, scores


def annealed_langevin(
    score: Network,
    start: Any,
    noise_levels: Any,
    *,
    num_steps: int = 100,
    step_size: float = 0.1,
    denoise: bool = False,
    keep_levels: bool = False,
) -> Tensor:
    """Move a batch of points by x + h score(x, σ) + √(2h) ξ at each noise level σ in turn.

    Modes are weighed at the high levels, where they overlap, and sharpened at the low ones. There
    is no Metropolis test, so the draws are approximate. They improve with more and shorter steps.

    Args:
        score: A module or a function. Given a batch and σ, a 0-dim tensor, it gives the gradient of
            the log density of the data plus N(0, σ²) noise.
        start: One point in each row, such as the first level times standard normal noise.
        noise_levels: Decreasing. The first should be about the greatest distance between modes.
        num_steps: At each level.
        step_size: h / σ². The steps inflate a variance by at most 1 / (1 - step_size / 2).
        denoise: Whether to end with x + σ² score(x, σ), the mean of the data given x.
        keep_levels: Whether to return the points after every level, along a new first axis.

    Returns:
        The points, shaped like ``start``. Each row is an independent draw.
    """
    points = as_batch("start", start, checked("score", score))
    levels = _as_levels(noise_levels)
    num_steps = options.count("num_steps", num_steps)
    if (step_size := options.positive("step_size", step_size)) >= 2:
        raise ValueError(f"step_size is h / σ², and must be below 2 to be stable, not {step_size}.")
    kept = []
    with torch.no_grad(), evaluating(score):
        for level in levels:
            # With no test to share, independent chains are one chain over all their coordinates.
            density = partial(_evaluate, score, points.shape, points.new_tensor(level))
            epsilon = scalar(level * math.sqrt(2 * step_size))
            transition = UnadjustedLangevin(density, Diagonal(ONE), epsilon, learns=False)
            state = density(points.flatten())
            for _ in range(num_steps):
                _, state, _ = transition.step(state)
            points = state.position.reshape(points.shape)
            kept += [points] if keep_levels else []
    if denoise:
        points = points + levels[-1] ** 2 * state.gradient.reshape(points.shape)
    return torch.stack([*kept[:-1], points]) if keep_levels else points


def _evaluate(score: Network, shape: torch.Size, level: Tensor, position: Tensor) -> State:
    """Make a state whose gradient is the score.

    The log density is unknown, and without a test any constant will do.
    """
    gradient = scores(score, position.reshape(shape).detach(), level).detach().flatten()
    if not gradient.isfinite().all():
        raise ValueError(
            f"The score is not finite at the noise level {float(level):g}, where the points reach "
            f"{float(position.abs().max()):.3g}. If they ran away, check its sign, that it is a "
            "score and not a predicted noise, and lower step_size."
        )
    return State(position, ZERO, gradient, position, ZERO)


def _as_levels(noise_levels: Any) -> list[float]:
    try:
        levels = [options.positive("Each of noise_levels", level) for level in noise_levels]
    except TypeError:
        levels = []
    if not levels or levels != sorted(levels, reverse=True):
        raise ValueError(f"noise_levels must be a decreasing sequence, not {noise_levels!r}.")
    return levels
