"""Finds a posterior's modes, and draws from a mixture that has a part on each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..chains.chain import Chain
from ..geometry import Fit
from ..kernels import Plan
from ..transitions import Block, State, scalar
from ..transitions.modes import Mode, ModeJump
from ..transitions.student import student_log_constant, student_noise
from ..warmup.components import component_peaks
from ..warmup.search import ModeSearch

_SEARCH_EFFORT = 200  # as in so many steps of warm-up
_STARTS = 64, 8  # native, and through torch


@np.errstate(all="ignore")
def find_modes(plan: Plan, chain: Chain, first: Fit) -> list[Mode]:
    """``first`` may span several, such as a cloud of particles does. It is then split up."""
    density = plan.with_gradient or plan.problem.density
    count = _STARTS[not plan.problem.native]
    search = ModeSearch(chain, chain.run, density, _SEARCH_EFFORT, first)
    peaks = component_peaks(chain, plan.with_gradient)
    search.look_from(peaks)
    search.look_widely(plan.target.draw_dispersed(count).numpy(force=True))
    if len(modes := search.modes) > 1:
        one = search.fit_from(first.positions[-1])
        search = ModeSearch(chain, chain.run, density, _SEARCH_EFFORT, one)
        search.look_from(np.vstack([*[mode.centre for mode in modes], first.positions[:count]]))
    return search.modes


class ModeSource(NamedTuple):
    """The mixture of Student-t's for which the jump is reversible."""

    jump: ModeJump
    log_constant: Tensor

    @staticmethod
    def among(modes: Sequence[Mode], like: Tensor) -> ModeSource:
        jump = ModeJump.among(modes, like)
        df = float(jump.shuffle.student.df)
        return ModeSource(jump, scalar(student_log_constant(df, len(like))))

    @property
    def block(self) -> Block:
        return self.jump.shuffle.block

    def draw(self, reference: State) -> Tensor:
        return self.jump.landing(student_noise(reference.position, self.jump.shuffle.student.df))[0]

    def log_density(self, drawn: State, reference: State) -> Tensor:
        return self.jump.log_density(drawn, reference) + self.log_constant
