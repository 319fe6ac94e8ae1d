"""The random walk, on the unconstrained scale."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .. import options
from ..geometry import Dense, Diagonal, Metric, as_torch
from ..target import listed
from ..transitions import StepSize, Transition, WalkMove, scalar
from .base import BaseProposal, Scope


class RandomWalk(BaseProposal):
    """Add symmetric noise to the unconstrained position.

    With neither ``scale`` nor ``covariance``, warm-up learns the covariance and its size.

    Args:
        scale: The noise's standard deviation: a number, or a dict with a number or tensor per site.
        covariance: Its covariance, over the flattened sites in the sorted order of their names.
        df: Degrees of freedom for Student-t noise. The default is Gaussian.
        target_accept_prob: What a learned walk aims at: by default from 0.44 in one dimension to
            0.234 in many (Roberts and Rosenthal, Statist. Sci. 16, 2001).
    """

    continuous = True

    def __init__(
        self,
        scale: Any = None,
        *,
        covariance: Any = None,
        df: float | None = None,
        target_accept_prob: float | None = None,
    ) -> None:
        if sum(given is not None for given in (scale, covariance, target_accept_prob)) > 1:
            raise ValueError(
                "Give RandomWalk only one of scale, covariance and target_accept_prob."
            )
        if isinstance(scale, Mapping):
            scale = {name: _scales(f"scale[{name!r}]", value) for name, value in scale.items()}
        elif scale is not None:
            scale = _scales("scale", scale)
        self.scale = scale
        self.factor = None if covariance is None else _cholesky(covariance)
        self.df = None if df is None else options.positive("df", df)
        self.target_accept_prob = target_accept_prob
        if target_accept_prob is not None:
            self.target_accept_prob = options.probability("target_accept_prob", target_accept_prob)

    def transition(self, scope: Scope) -> Transition:
        position = scope.compiled.examples[0]
        move = WalkMove.learning(scope.block, position, self.target_accept_prob)
        if self.scale is not None or self.factor is not None:
            metric = as_torch(self._given_metric(scope, len(scope.example)), position.device)
            move = move._replace(metric=metric, epsilon=StepSize.fixed(1.0), learns=False)
        return scope.rule(move._replace(df=None if self.df is None else scalar(self.df)))

    def _given_metric(self, scope: Scope, size: int) -> Metric:
        if self.factor is not None:
            if len(self.factor) != size:
                raise ValueError(
                    f"covariance has shape {self.factor.shape}, and {listed(scope.sites)} have "
                    f"{size} unconstrained coordinates. Give it shape {(size, size)}."
                )
            return Dense.of(self.factor)
        if not isinstance(self.scale, dict):
            return Diagonal(_spread("scale", self.scale, (size,)))
        if set(self.scale) != set(scope.sites):
            raise ValueError(
                f"scale names {listed(self.scale)}. Give one for each of {listed(scope.sites)}."
            )
        shapes = scope.compiled.target.unconstrained.shapes
        parts = [_spread(f"scale[{n!r}]", self.scale[n], tuple(shapes[n])) for n in scope.sites]
        return Diagonal(np.concatenate(parts))


def _array(name: str, value: Any) -> np.ndarray:
    try:
        return np.array(value.numpy(force=True) if torch.is_tensor(value) else value, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers, not {value!r}.") from None


def _scales(name: str, value: Any) -> np.ndarray:
    scales = _array(name, value)
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise ValueError(f"{name} must be positive and finite, not {value!r}.")
    return scales


def _spread(name: str, scales: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.broadcast_to(scales, shape).flatten()
    except ValueError:
        raise ValueError(
            f"{name} has shape {scales.shape}. Give a number, or the unconstrained shape {shape}."
        ) from None


def _cholesky(covariance: Any) -> np.ndarray:
    matrix = np.atleast_2d(_array("covariance", covariance))
    if not np.isfinite(matrix).all():
        raise ValueError("covariance must be finite.")
    try:
        factor = np.linalg.cholesky(matrix)
        sizes = np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
        if matrix.ndim == 2 and (np.abs(matrix - matrix.T) <= 1e-4 * sizes).all():
            return factor
    except np.linalg.LinAlgError:
        pass
    raise ValueError("covariance must be a symmetric, positive definite matrix.")
