"""A proposal made ready for independent draws, which rejection and importance sampling share."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from ..chains.rows import joined, make_rows, map_rows
from ..chains.runner import Runner, one_blas_thread
from ..chains.state import ChainState
from ..geometry import Fit
from ..proposals import BaseProposal, Fitted, Prior
from ..transitions import Block, Composition, Metropolis, State, hooks
from ..transitions.independent import (
    Importance,
    IndependentMove,
    IndependentProposal,
    StudentProposal,
    Weighted,
)
from ..transitions.state import parts_of
from ..transitions.student import Student
from ..warmup.adaptation import run_stages
from ..warmup.flows import flow_training
from ..warmup.schedule import exploration
from ..warmup.windows import estimate_of
from .plan import Plan

_WARMUP_STEPS = 1000, 300  # native, and through torch


class Weighing:
    """A fitted proposal that draws positions and gives them their importance weights.

    Sites with no proposal get ``fitted``, or the prior if the model has discrete latents.
    """

    def __init__(self, plan: Plan, proposal: BaseProposal | None, fitted: Fitted) -> None:
        compiled, default = plan.compiled, Prior() if plan.target.discrete else fitted
        reference = compiled.density(plan.example)
        q = plan.distribution_of(proposal or default, default)
        self.runner = Runner(compiled, int(torch.randint(2**62, ())))
        self.fit: Fit | None = None
        self.explorer: ChainState | None = None  #: the chain that made the fit
        if any(parts_of(q, Student)):
            self.explorer, q = _learn(plan, self.runner, q, reference)
            self.fit = estimate_of(self.explorer)
        self.importance = Importance(compiled.density, q, reference)

    def fitted_to(self, fit: Fit) -> Weighing:
        """A copy whose proposal is a Student-t over all the coordinates."""
        like = self.importance.reference.position
        student = StudentProposal(Block.whole(len(like)), Student.standard(like, None))
        return self.drawing_from(student.fitted(fit))

    def drawing_from(self, proposal: IndependentProposal) -> Weighing:
        other = copy.copy(self)
        other.importance = self.importance._replace(proposal=proposal)
        return other

    def draw(self, count: int) -> Weighted:
        return joined(list(self.draw_in_chunks(count)))

    def draw_in_chunks(self, count: int) -> Iterator[Weighted]:
        return make_rows(self.runner, _draw, self.importance, count)

    def at(self, positions: Tensor) -> Weighted:
        return map_rows(self.runner, _weigh, self.importance, positions)[1]


def _draw(importance: Importance) -> tuple[Importance, Weighted]:
    return importance, importance.draw()


def _weigh(importance: Importance, position: Tensor) -> tuple[Importance, Weighted]:
    return importance, importance.at(position)


def _learn(
    plan: Plan, runner: Runner, proposal: IndependentProposal, start: State
) -> tuple[ChainState, IndependentProposal]:
    """Warm up as far as the mass matrix and any flow. Returns the chain, and q as fitted."""
    steps, density = _WARMUP_STEPS[not plan.compiled.native], plan.compiled.density
    starts = plan.target.draw_dispersed(steps // 16)
    config = plan.warmup_config(steps, Composition(()))._replace(density=density)
    move = IndependentMove(proposal, start)
    chain = ChainState.new(Metropolis(density, move), start, plan.target.unconstrained, steps)
    with one_blas_thread():
        if any(parts_of(move, hooks.Trainable)):
            chain = run_stages(runner, chain, *flow_training(config, chain, starts))
            return chain, chain.transition.move.proposal
        chain = run_stages(runner, chain, *exploration(config, chain.state))
    return chain, hooks.fitted(proposal, estimate_of(chain))
