"""A proposal made ready for independent draws, which rejection and importance sampling share."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..chains.chain import Chain
from ..chains.rows import make_rows, map_rows
from ..geometry import Fit
from ..proposals import BaseProposal, Fitted, Prior
from ..proposals.source import source_of
from ..transitions import Block, Cycle, Metropolis, adapt
from ..transitions.sources import Importance, Source, SourceMove, StudentProposal, Weighted
from ..transitions.state import parts_of, responds
from ..transitions.student import Student
from ..warmup.flows import FlowWarmUp
from .plan import Plan
from .run import one_blas_thread

_WARMUP_STEPS = 1000, 300  # native, and through torch


class Weighing:
    """Sites with no proposal get ``fitted``, or the prior if the model has discrete latents."""

    def __init__(self, plan: Plan, proposal: BaseProposal | None, fitted: Fitted) -> None:
        problem, default = plan.problem, Prior() if plan.target.discrete else fitted
        reference = problem.density(plan.example)
        source = source_of(proposal or default, default, problem, plan.args, plan.kwargs)
        self.chain = Chain(problem, Cycle(()), reference, int(torch.randint(2**62, ())))
        self.fit: Fit | None = None
        self.explorer: Chain | None = None  #: the chain that made the fit, as it then was
        if any(parts_of(source, Student)):
            self.fit, source = _Learning(plan, self.chain).learn(SourceMove(source, reference))
            self.explorer = copy.copy(self.chain)
        self.importance = Importance(problem.density, source, reference)

    def fitted_to(self, fit: Fit) -> Weighing:
        """With a Student-t over all the coordinates as the proposal."""
        like = self.importance.reference.position
        student = StudentProposal(Block(((0, len(like)),)), Student.standard(like, None))
        return self.drawing_from(student.fitted(fit))

    def drawing_from(self, source: Source) -> Weighing:
        other = copy.copy(self)
        other.importance = self.importance._replace(source=source)
        return other

    def draw(self, count: int) -> Iterator[Weighted]:
        """In chunks."""
        return make_rows(self.chain, _draw, self.importance, count)

    def at(self, positions: Tensor) -> Weighted:
        return map_rows(self.chain, _weigh, self.importance, positions)[1]


def _draw(importance: Importance) -> tuple[Importance, Weighted]:
    return importance, importance.draw()


def _weigh(importance: Importance, position: Tensor) -> tuple[Importance, Weighted]:
    return importance, importance.at(position)


class _Learning(FlowWarmUp):
    """Warm-up as far as the fit, and the training of any flow."""

    def __init__(self, plan: Plan, chain: Chain) -> None:
        steps = _WARMUP_STEPS[not plan.problem.native]
        starts = plan.target.draw_dispersed(steps // 16)
        super().__init__(chain, plan.means(steps)._replace(own=plan.problem.density), starts)

    @np.errstate(all="ignore")  # early rounds may overflow, and their fits are then passed over
    def learn(self, move: SourceMove) -> tuple[Fit, Source]:
        with one_blas_thread():
            fit = self._explore()
            if responds(move, "trained"):
                test: Any = self._fitted(Metropolis(self.means.own, move), fit)
                return fit, test.move.source
        return fit, adapt(move.source, "fitted", fit)
