"""Sweeps for a discrete site that sets the location or scale of a continuous one."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch

from ..chains.problem import Problem
from ..target.switches import Switches
from ..transitions import Block, Cycle
from ..transitions.state import parts_of
from ..transitions.sweep import Sweep
from ..transitions.tailored import ChartDensity, ChartTerms, InChart
from ..transitions.windows import Continuous
from .discrete import default_sweeps, sweep_of

_MOST_UPDATED_SINGLY = 32  # each takes a whole evaluation, which only a spike is worth


def standardised_sweeps(
    problem: Problem, switches: Switches, discrete: Sequence[str], continuous: Sequence[str]
) -> InChart | None:
    """Sweeps of the given sites with the standardised values held fixed, if any needs one."""
    discrete = [name for name in discrete if name in switches.switching]
    if not discrete and not continuous:
        return None
    chart, inverse = map(problem.prepare_of_position, (switches.chart, switches.unchart))
    density, view = ChartDensity(problem.density, inverse), copy.copy(problem)
    examples = [chart(position)[0].nan_to_num(0.0, 0.0, 0.0) for position in problem.examples]
    start = torch.where(problem.target.is_discrete, examples[0], examples[0].clamp(-2, 2))
    vars(view).update(density=density, terms=ChartTerms(problem.terms, inverse), examples=[start])
    sweeps = default_sweeps(view, discrete).parts
    if continuous:
        block = Block.of(problem.target.unconstrained.spans, continuous)
        sweeps += (sweep_of(view, list(continuous), Continuous.learning(block.take(start)), row=1),)
    singles = sum(sweep.singles for sweep in parts_of(sweeps, Sweep))
    if singles > _MOST_UPDATED_SINGLY and not switches.spiked:
        return None
    return InChart(chart, density, Cycle(sweeps))
