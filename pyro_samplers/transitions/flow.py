"""Independent draws from a normalising flow, which learns from the chain's draws."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..geometry import Dense, Fit, as_numpy, as_torch
from .moves import Block
from .state import ONE, State, scalar
from .student import Student, student_noise

_STUDENT_SHARE = 0.02
_RIDGE = 0.01


class FlowFunctions(NamedTuple):
    """A flow on whitened points. Each function takes its weights first, as one vector."""

    forward: Callable[[Tensor, Tensor], Tensor]  #: standard normal noise to a point
    log_prob: Callable[[Tensor, Tensor], Tensor]
    train: Callable[[Tensor, Tensor, int, np.random.Generator], Tensor]


class FlowProposal(NamedTuple):
    """The mixture q = (1 - s) flow + s Student-t, whose Student-t also whitens the flow's points.

    Its tails keep the weights f / q bounded where the flow has seen no draws (Hesterberg,
    Technometrics 37, 1995). Until the flow is trained, s = 1.
    """

    block: Block
    flow: FlowFunctions
    weights: Tensor
    student: Student
    share: Tensor = ONE

    def sample(self, state: State) -> Tensor:
        like = self.student.centre
        flowed = self.flow.forward(self.weights, torch.randn_like(like))
        is_student = torch.rand_like(state.log_density) < self.share
        z = torch.where(is_student, student_noise(like, self.student.df), flowed)
        return self.block.put(state.position, self.student.colour(z))

    def log_prob(self, drawn: State, state: State) -> Tensor:
        x, student = self.block.take(drawn.position), self.student
        log_student = student.log_prob(x)
        log_flow = self.flow.log_prob(self.weights, student.whiten(x)) - student.log_det
        return torch.logaddexp(log_student + self.share.log(), log_flow + (1 - self.share).log())

    def fitted(self, fit: Fit) -> FlowProposal:
        return self._replace(student=self.student.matching(fit.restricted(self.block.columns)))

    def trained(
        self, positions: np.ndarray, steps: int, random: np.random.Generator
    ) -> FlowProposal:
        points = positions[:, self.block.columns]
        student = _spanning(self.student, points) if self.share == 1 else self.student
        whitened = student.whiten(self.weights.new_tensor(points))
        weights = self.flow.train(self.weights, whitened, steps, random)
        return self._replace(weights=weights, student=student, share=scalar(_STUDENT_SHARE))


def _spanning(student: Student, points: np.ndarray) -> Student:
    """Give the Student-t the points' mean and covariance.

    The factor is triangular, which suits an autoregressive flow.
    """
    centre, old = points.mean(0), as_numpy(student.metric).colour(np.eye(points.shape[1]))
    rows = np.vstack([(points - centre) / math.sqrt(len(points)), math.sqrt(_RIDGE) * old])
    metric = as_torch(Dense.of(np.linalg.qr(rows)[1].T.copy()), student.centre.device)
    return student.reshaped(centre=student.centre.new_tensor(centre), metric=metric, width=ONE)
