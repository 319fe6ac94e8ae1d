"""A proposal made ready for independent draws, which rejection and importance sampling share."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..chain import Chain
from ..geometry import Fit
from ..proposals import BaseProposal, Fitted, Prior
from ..proposals.discrete import default_sweeps
from ..proposals.source import source_of
from ..rows import make_rows, map_rows
from ..transitions import Block, Cycle, FittedMove, adapt
from ..transitions.sources import Importance, StudentSource, Weighted
from ..transitions.student import Student
from ..warmup import WarmUp
from .plan import Plan
from .run import one_blas_thread

_WARMUP_STEPS = 1000, 300  # native, and through torch
_RIVALS = 8


class Weighing:
    """Sites with no proposal get ``fitted``, or the prior if the model has discrete latents."""

    def __init__(self, plan: Plan, proposal: BaseProposal | None, fitted: Fitted) -> None:
        problem, default = plan.problem, Prior() if plan.target.discrete else fitted
        reference = problem.density(plan.example)
        source = source_of(proposal or default, default, problem, plan.args, plan.kwargs)
        self.chain = Chain(problem, Cycle(()), reference, int(torch.randint(2**62, ())))
        steps = _WARMUP_STEPS[not problem.native]
        self.fit = _Fitting(self.chain, steps).fit(plan) if _needs_fit(source) else None
        source = adapt(source, "matched", self.fit)
        self.importance = Importance(problem.density, source, reference)

    def fitted_to(self, fit: Fit) -> Weighing:
        """With a Student-t over all the coordinates as the proposal."""
        like, other = self.importance.reference.position, copy.copy(self)
        move = FittedMove(Block(((0, len(like)),)), Student.standard(like, None))
        other.importance = self.importance._replace(source=StudentSource(move).matched(fit))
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


def _needs_fit(nest: Any) -> bool:
    return isinstance(nest, StudentSource) or isinstance(nest, tuple) and any(map(_needs_fit, nest))


class _Fitting(WarmUp):
    """The part of warm-up that needs no transition of the kernel's own."""

    @np.errstate(all="ignore")  # early rounds may overflow, and their fits are then passed over
    def fit(self, plan: Plan) -> Fit:
        problem, discrete = plan.problem, list(plan.target.discrete)
        sweeps = default_sweeps(problem, discrete) if discrete else None
        rivals = plan.target.draw_dispersed(_RIVALS)
        with one_blas_thread():
            return self._explore(problem.density, plan.with_gradient, rivals, sweeps)
