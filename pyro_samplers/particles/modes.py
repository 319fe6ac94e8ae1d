"""The modes that particles should cover, and a mixture that has a part on each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..chains.runner import Runner
from ..geometry import Diagonal, Fit
from ..kernels import Plan
from ..kernels.unvisited_modes import new_explorer
from ..transitions import Block, State, scalar
from ..transitions.independent import IndependentProposal
from ..transitions.modes import Mode, ModeJump
from ..transitions.student import student_noise
from ..warmup.modes.peaks import Optimiser
from ..warmup.modes.search import Basin, find_modes
from ..warmup.modes.starts import widened

_SEARCH_EFFORT = 200  # as in so many steps of warm-up
_STARTS = 64, 8  # native, and through torch


def modes_around(plan: Plan, runner: Runner, fit: Fit) -> list[Basin]:
    """Search from a fit's draws and from dispersed starts. The fit may span several modes."""
    density, count = plan.with_gradient or plan.compiled.density, _STARTS[not plan.compiled.native]
    chain = new_explorer(runner, density, plan.example, _SEARCH_EFFORT).noting(fit=fit)
    starts = widened(plan.compiled, plan.target.draw_dispersed(count), plan.example)
    return find_modes(runner, chain, np.vstack([starts, fit.positions[:count]]), is_thorough=True)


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
    """On each mode, coordinates that stray one at a time, as those of a Student-t do not."""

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
    """A path from lighter tails than the posterior's would leave out their mass unnoticed."""
    centred = [core._replace(metric=mode.metric) for mode, core in zip(modes, cores, strict=True)]
    bulk, tails = ModeProposal.among(modes, like), ModeProposal.among(centred, like, df=1)
    scales = like.new_tensor(np.stack([core.metric.scale for core in cores]))
    apart = _CauchyProposal(bulk.block, tails.jump.centres, scales)
    return bulk, tails, ModeProposal.among(cores, like, df=1), apart
