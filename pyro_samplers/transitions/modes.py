"""A proposal that carries a point from one known mode to the matching place in another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from ..geometry import Dense, Diagonal, Metric, as_torch
from .moves import Block, CrankNicolsonMove
from .state import State
from .step_size import StepSize
from .student import Student

_EVEN_SHARE = 0.3  # of the weight, in case a mode's mass was misjudged


class Mode(NamedTuple):
    """A Gaussian that approximates one mode, in NumPy."""

    centre: np.ndarray
    metric: Metric
    log_mass: float  #: up to a constant that all modes share


class ModeJump(NamedTuple):
    """Reversible for a mixture of Student-t's, one on each mode.

    Pick the point's mode by its responsibility, whiten the point there, take a Crank-Nicolson step,
    and colour it for a mode drawn by weight. Its acceptance does not depend on the modes' widths.
    """

    centres: Tensor  #: one mode in each row
    metrics: Metric  #: stacked
    log_weights: Tensor
    log_volumes: Tensor
    shuffle: CrankNicolsonMove

    @staticmethod
    def among(modes: Sequence[Mode], like: Tensor) -> ModeJump:
        size, metrics = len(like), [mode.metric for mode in modes]
        stacked: Metric
        if isinstance(metrics[0], Dense):
            stacked = Dense(*map(np.stack, zip(*metrics, strict=True)))
        else:
            metrics = [Diagonal(metric.scale) for metric in metrics]
            stacked = Diagonal(np.stack([metric.scale[None] for metric in metrics]))
        masses = softmax([mode.log_mass for mode in modes])
        student = Student.standard(like, 4 + size)
        student = student._replace(metric=Diagonal(torch.ones_like(like)))
        return ModeJump(
            like.new_tensor(np.stack([mode.centre for mode in modes])),
            as_torch(stacked, like.device),
            like.new_tensor(np.log((1 - _EVEN_SHARE) * masses + _EVEN_SHARE / len(modes))),
            like.new_tensor([metric.log_volume() for metric in metrics]),
            CrankNicolsonMove(Block(((0, size),)), student, StepSize.seeking(0.5, 0.3, 1.0)),
        )

    def propose(self, state: State) -> Tensor:
        whitened, log_terms = self._components(state.position)
        z = whitened[_drawn_by(log_terms)][0]
        z = self.shuffle.propose(state._replace(position=z))
        return (self.centres + self.metrics.colour(z[None])[:, 0])[_drawn_by(self.log_weights)][0]

    def log_density(self, proposed: State, current: State) -> Tensor:
        return self._components(proposed.position)[1].logsumexp(0)

    def updated(self, acceptance: Tensor) -> ModeJump:
        return self._replace(shuffle=self.shuffle.updated(acceptance))

    def _components(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The position whitened for each mode, and the logarithm of each term of the mixture."""
        z, df = (
            self.metrics.whiten((position - self.centres)[:, None])[:, 0],
            self.shuffle.student.df,
        )
        log_tails = -(df + len(position)) / 2 * torch.log1p(z.square().sum(1) / df)
        return z, self.log_weights - self.log_volumes + log_tails


def _drawn_by(log_weights: Tensor) -> Tensor:
    """An index of shape (1,): that of the exponential clock which rings first."""
    return (log_weights - torch.empty_like(log_weights).exponential_().log()).argmax(0, True)
