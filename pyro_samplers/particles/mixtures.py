"""Mixture proposals that cover a posterior's modes and tails."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..chains.runner import Runner
from ..compiler import NotCompilable
from ..geometry import Diagonal
from ..kernels import Plan
from ..kernels.weighing import Weighing
from ..proposals import Prior
from ..target import ModelError
from ..transitions import Block, State, scalar
from ..transitions.independent import IndependentProposal, MixedProposal, StudentProposal
from ..transitions.modes import Mode, ModeJump
from ..transitions.student import student_noise
from ..warmup.modes.peaks import Optimiser
from ..warmup.modes.search import Basin
from .weights import is_uneven

_PILOT_DRAWS = 4096, 256  # native, and through torch
_EVEN_SHARE = 0.15  # of the weight, since a part may matter only where the pilot did not go
_UPDATES = 20
_WIDENING = 3.0


def defended(plan: Plan, fitted: Weighing, modes: Sequence[Mode]) -> Weighing:
    """Widen a fitted proposal to a defensive mixture (Hesterberg, Technometrics 37, 1995).

    It adds any other modes and, with those or uneven weights, heavy tails and a proper prior. With
    a share α of the prior in it, no weight exceeds the greatest likelihood over α.
    """
    count = _PILOT_DRAWS[not plan.compiled.native]
    parts: list[Any] = [fitted.importance.proposal]
    if len(modes) > 1:
        parts.append(ModeProposal.among(modes, plan.example))
    if len(modes) > 1 or is_uneven(fitted.draw(count).log_weight):
        parts.append(_widened(parts[0]))
        with suppress(ModelError, NotCompilable):
            parts.append(plan.distribution_of(Prior(), Prior()))
    return fitted if len(parts) == 1 else mixture_of(plan, fitted, parts)


def mixture_of(plan: Plan, weighing: Weighing, parts: Sequence[IndependentProposal]) -> Weighing:
    """Mix proposals in the shares that EM fits to a pilot (Cappé et al., arXiv:0710.4242)."""
    count = _PILOT_DRAWS[not plan.compiled.native]

    def mixed(shares: torch.Tensor) -> Weighing:
        return weighing.drawing_from(MixedProposal(tuple(parts), shares))

    alone = torch.eye(len(parts), dtype=torch.float64, device=plan.example.device)
    shares = even = alone.mean(0)
    states, log_weights = mixed(even).draw(count)
    possible = log_weights > -math.inf
    if not possible.any():
        return weighing.drawing_from(parts[0])
    positions, weights = states.position[possible], log_weights[possible].softmax(0)
    log_densities = -torch.stack([mixed(one).at(positions).log_weight for one in alone], 1)
    for _ in range(_UPDATES):
        shares = weights @ (shares.log() + log_densities).softmax(1)
    return mixed(shares.lerp(even, _EVEN_SHARE))


def _widened(proposal: StudentProposal) -> StudentProposal:
    """A Cauchy distribution, wider than the Student-t."""
    student = proposal.student
    return proposal._replace(
        student=student.reshaped(df=scalar(1), width=_WIDENING * student.width)
    )


def core_of(runner: Runner, basin: Basin) -> Mode:
    """The peak, with its half-width at half its height along each axis.

    Under heavy tails, a short chain may stay so far out that its fit has no mass near the peak.
    """
    optimiser, peak = Optimiser.of(runner, basin.chain), basin.peak.positions
    widths = np.outer(2.0 ** np.arange(-12, 1.5, 0.5), basin.fit.metric.scale)
    falls = basin.height - np.stack([optimiser.log_densities(peak + np.diag(x)) for x in widths])
    best = np.abs(falls - math.log(2)).argmin(0)
    return Mode(peak[0], Diagonal(widths[best, np.arange(len(best))]), 0.0, peak)


class ModeProposal(NamedTuple):
    """The mixture of Student-t's for which the jump is reversible."""

    jump: ModeJump

    @staticmethod
    def among(modes: Sequence[Mode], like: Tensor, df: float | None = None) -> ModeProposal:
        jump = ModeJump.among(modes, like)
        if df is not None:
            student = jump.shuffle.student.reshaped(df=scalar(df))
            jump = jump._replace(shuffle=jump.shuffle._replace(student=student))
        return ModeProposal(jump)

    @property
    def block(self) -> Block:
        return self.jump.shuffle.block

    def sample(self, reference: State) -> Tensor:
        return self.jump.landing(student_noise(reference.position, self.jump.shuffle.student.df))[0]

    def log_prob(self, drawn: State, reference: State) -> Tensor:
        return self.jump.log_density(drawn, reference) + self.jump.shuffle.student.log_constant


class _CauchyProposal(NamedTuple):
    """A mixture of products of Cauchys, whose coordinates go far out one at a time."""

    block: Block
    centres: Tensor  #: one mode in each row
    scales: Tensor

    def sample(self, reference: State) -> Tensor:
        mode = (torch.rand_like(self.centres[0, :1]) * len(self.centres)).long()
        noise = torch.empty_like(reference.position).cauchy_()
        return self.centres[mode][0] + self.scales[mode][0] * noise

    def log_prob(self, drawn: State, reference: State) -> Tensor:
        z = (drawn.position - self.centres) / self.scales
        log_terms = -(math.pi * self.scales * (1 + z.square())).log().sum(1)
        return log_terms.logsumexp(0) - math.log(len(log_terms))


def covering_proposals(
    modes: Sequence[Mode], cores: Sequence[Mode], like: Tensor
) -> tuple[IndependentProposal, ...]:
    """Heavy-tailed proposals on the modes. A path from lighter tails would lose mass unnoticed."""
    centred = [core._replace(metric=mode.metric) for mode, core in zip(modes, cores, strict=True)]
    bulk, tails = ModeProposal.among(modes, like), ModeProposal.among(centred, like, df=1)
    scales = like.new_tensor(np.stack([core.metric.scale for core in cores]))
    apart = _CauchyProposal(bulk.block, tails.jump.centres, scales)
    return bulk, tails, ModeProposal.among(cores, like, df=1), apart
