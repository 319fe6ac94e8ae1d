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
_COMMON_SHARE = 0.05


class Mode(NamedTuple):
    """A Gaussian that approximates the continuous coordinates of one mode, in NumPy."""

    centre: np.ndarray
    metric: Metric
    log_mass: float  #: up to a constant that all modes share
    draws: np.ndarray  #: whole positions, one in each row


class ModeJump(NamedTuple):
    """A move between modes that is reversible for a mixture of Student-t's, one on each mode.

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
            CrankNicolsonMove(Block.whole(size), student, StepSize.seeking(0.5, 0.3, 1.0)),
        )

    def propose(self, state: State) -> Tensor:
        return self.hop(state)[0]

    def hop(self, state: State) -> tuple[Tensor, Tensor, Tensor]:
        """Draw a position, and say which mode it left and which it reached."""
        whitened, log_terms = self._components(state.position)
        left = _drawn_by(log_terms)
        z = self.shuffle.propose(state._replace(position=whitened[left][0]))
        position, reached = self.landing(z)
        return position, left, reached

    def landing(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a mode by weight and colour a whitened point for it. Return the point and mode."""
        mode = _drawn_by(self.log_weights)
        return (self.centres + self.metrics.colour(z[None])[:, 0])[mode][0], mode

    def log_density(self, proposed: State, current: State) -> Tensor:
        return self._components(proposed.position)[1].logsumexp(0)

    def is_in_first(self, state: State) -> Tensor:
        return self._components(state.position)[1].argmax() == 0

    def updated(self, acceptance: Tensor) -> ModeJump:
        return self._replace(shuffle=self.shuffle.updated(acceptance))

    def _components(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The position whitened for each mode, and the logarithm of each term of the mixture."""
        z = self.metrics.whiten((position - self.centres)[:, None])[:, 0]
        df = self.shuffle.student.df
        log_tails = -(df + len(position)) / 2 * torch.log1p(z.square().sum(1) / df)
        return z, self.log_weights - self.log_volumes + log_tails


class LabelledJump(NamedTuple):
    """A jump of the continuous ``block`` that takes the discrete coordinates along.

    Where two modes' typical values a and b differ, z becomes a + b - z. That is its own inverse,
    so the test is the same as for the block alone.
    """

    jump: ModeJump
    block: Block
    labels: Tensor  #: a typical position in each mode

    @staticmethod
    def among(modes: Sequence[Mode], block: Block, like: Tensor) -> LabelledJump:
        labels = np.stack([np.quantile(mode.draws, 0.5, axis=0, method="lower") for mode in modes])
        for mode, row in zip(modes, labels, strict=True):  # chance alone must not make them differ
            shared = (mode.draws == labels[0]).mean(0) > _COMMON_SHARE
            row[shared] = labels[0, shared]
        return LabelledJump(ModeJump.among(modes, block.take(like)), block, like.new_tensor(labels))

    def propose(self, state: State) -> Tensor:
        part, left, reached = self.jump.hop(self._within(state))
        a, b = self.labels[left][0], self.labels[reached][0]
        return self.block.put(torch.where(a == b, state.position, a + b - state.position), part)

    def log_density(self, proposed: State, current: State) -> Tensor:
        return self.jump.log_density(self._within(proposed), current)

    def is_in_first(self, state: State) -> Tensor:
        return self.jump.is_in_first(self._within(state))

    def updated(self, acceptance: Tensor) -> LabelledJump:
        return self._replace(jump=self.jump.updated(acceptance))

    def _within(self, state: State) -> State:
        return state._replace(position=self.block.take(state.position))


def _drawn_by(log_weights: Tensor) -> Tensor:
    """Draw an index of shape (1,) by the weights, as the first exponential clock to ring."""
    return (log_weights - torch.empty_like(log_weights).exponential_().log()).argmax(0, True)
