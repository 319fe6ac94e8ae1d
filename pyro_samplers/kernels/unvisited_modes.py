"""The warning of a mode that warm-up's multi-start search reached and the draws never did."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from ..chains.runner import Runner
from ..chains.state import ChainState
from ..transitions import Composition, Density
from ..warmup.adaptation import run_stages
from ..warmup.explorer import start_exploring
from ..warmup.modes.search import find_modes, shares_in
from ..warmup.windows import InitialWindows, SlowWindows
from .plan import Plan

_LEAST_DRAWS, _MOST_DRAWS = 40, 200
_LEAST_EVALUATIONS, _SHARE_OF_RUN = 200_000, 0.1  # that the fits of the modes may take
LEAST_MASS = 0.03  # as a multiple of that of the chain's own mode


def unvisited_mode_warnings(
    plan: Plan, chains: Sequence[ChainState], count: int, for_modes: str
) -> list[str]:
    """Weigh those modes with care, and see whether any draw belongs to each."""
    peaks = [peak for chain in chains for peak in chain.warmup.other_modes]
    if not peaks or len(chains[0].history.kept(count)) < _LEAST_DRAWS:
        return []
    runner, density = Runner(plan.compiled, seed=1), plan.with_gradient or plan.density
    own = next(fitted_explorers(plan, chains[0].warmup.steps, density, chains[0].state.position))
    spent = sum(float(chain.history.statistics(count)[1].evaluations.sum()) for chain in chains)
    budget = max(_LEAST_EVALUATIONS, _SHARE_OF_RUN * spent)
    modes = find_modes(runner, own, np.stack(peaks), is_thorough=True, budget=budget)
    draws = np.concatenate([chain.history.positions(count) for chain in chains])
    least = max(mode.log_mass for mode in modes) + math.log(LEAST_MASS)
    if all(
        share or mode.is_neck or mode.log_mass < least
        for mode, share in zip(modes, shares_in(runner, modes, draws), strict=True)
    ):
        return []
    return [
        "Warm-up saw another mode of comparable mass, which the draws never visit. Use "
        f"{for_modes} to weigh the modes. If they may be copies, as with a mixture's "
        "swapped labels, order the labels instead."
    ]


def new_explorer(runner: Runner, density: Density, position: Tensor, steps: int) -> ChainState:
    """A chain apart from any run's, ready to explore with the effort of so many warm-up steps."""
    layout = runner.compiled.target.unconstrained
    chain = ChainState.new(Composition(()), density(position), layout, steps)
    return start_exploring(runner, chain, density)


def fitted_explorers(
    plan: Plan, steps: int, density: Density, position: Tensor
) -> Iterator[ChainState]:
    """A new explorer with a quick fit, and then with a thorough one."""
    runner, steps = Runner(plan.compiled), min(max(steps, _LEAST_DRAWS), _MOST_DRAWS)
    chain = new_explorer(runner, density, position, steps)
    for stage in InitialWindows(steps), SlowWindows((steps // 2, steps)):
        chain = run_stages(runner, chain, stage)
        yield chain
