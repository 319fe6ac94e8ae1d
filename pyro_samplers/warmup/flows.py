"""Warm-up for a transition with a flow in it: find the modes, then draw and train in turn."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from torch import Tensor

from ..chains.runner import Runner
from ..chains.state import ChainState
from ..geometry import Fit, as_torch
from ..transitions import (
    Block,
    Composition,
    Density,
    Metropolis,
    StepSize,
    Transition,
    WalkMove,
    hooks,
)
from ..transitions.modes import Mode, ModeJump
from .adaptation import run_window
from .mixing import worst_autocorrelation_time
from .modes.search import find_modes
from .modes.starts import widened
from .schedule import Schedule, WarmupConfig, exploration
from .windows import estimate_of

_WINDOWS = (1, 1, 2)  # the draws of each, as a multiple of the steps
_MOST_DRAWS, _MOST_UPDATES, _MOST_THINNING = 5000, 500, 16


def flow_training(config: WarmupConfig, chain: ChainState, starts: Tensor) -> Schedule:
    """The stages that leave the chain with a trained flow. ``starts`` are for finding modes."""
    wide = widened(config.compiled, starts, chain.state.position)
    train = partial(_train, config=config, transition=chain.transition, starts=wide)
    return *exploration(config, chain.state), train


def _train(
    runner: Runner,
    chain: ChainState,
    config: WarmupConfig,
    transition: Transition,
    starts: np.ndarray,
) -> ChainState:
    """Until the flow is good, a walk and jumps between modes help the chain along."""
    explored, density, modes = estimate_of(chain), config.density, list[Mode]()
    fit, position = explored, chain.state.position
    if fit.columns is None:  # discrete sites cannot be optimised
        basins = find_modes(runner, chain, starts, is_thorough=True)
        modes, fit = [basin.as_mode(runner) for basin in basins], basins[0].fit
        position = basins[0].chain.state.position
    cycle = Composition((hooks.fitted(transition, fit), *_aids(density, position, fit, modes)))
    chain = chain._replace(transition=cycle, state=density(position))
    count, seen = min(max(config.steps, 50), _MOST_DRAWS), []
    for multiple in _WINDOWS:
        chain, pilot = run_window(runner, chain._replace(thinning=1), multiple * count // 2)
        time = worst_autocorrelation_time(pilot.states.position, config.is_discrete)
        chain = chain._replace(thinning=min(math.ceil(time / 2), _MOST_THINNING))
        chain, trace = run_window(runner, chain, multiple * count)
        seen.append(trace.states.position)
        updates = min(multiple * count // 8, _MOST_UPDATES)
        lesson = np.concatenate(seen), updates, runner.stream.generator
        chain = chain._replace(transition=hooks.trained(chain.transition, *lesson))
    return chain._replace(transition=chain.transition.parts[0]).noting(fit=explored)


def _aids(density: Density, position: Tensor, fit: Fit, modes: list[Mode]) -> list[Transition]:
    size, every = fit.positions.shape[1], np.arange(len(position))
    block = Block.where(np.isin(every, every if fit.columns is None else fit.columns))
    metric, epsilon = as_torch(fit.metric, position.device), StepSize.seeking(size**-0.5, 0.3)
    walk = Metropolis(density, WalkMove(block, metric, epsilon, None, True))
    if len(modes) < 2:
        return [walk]
    return [walk, Metropolis(density, ModeJump.among(modes, position))]
