"""The stages of a default warm-up, in order."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..chains.compiled_model import CompiledModel
from ..chains.runner import Runner
from ..chains.state import ChainState
from ..transitions import Block, Density, State, Transition, hooks
from ..transitions.learned import in_coordinates, takes_coordinates
from ..transitions.state import parts_of
from ..transitions.sweep import Sweep
from . import constants
from .adaptation import Stage, run_stages, run_window
from .coordinates import learn_again, start_learning
from .cost import effective_draw_cost
from .explorer import drop_walks, start_exploring
from .multistart import multistart
from .sharing import may_borrow, may_lend
from .tails import with_stretches
from .thinning import FinalWindows, choose_thinning
from .windows import InitialWindows, SlowWindows, estimate_of

Schedule = tuple[Stage, ...]


class WarmupConfig(NamedTuple):
    """What one chain's schedule is made from."""

    compiled: CompiledModel
    steps: int
    density: Density  #: that of the chain's own transition
    sweeps: Transition | None  #: for the discrete sites, if there are continuous ones too
    starts: Tensor  #: dispersed positions, for the multi-start search
    thinning: int | None = None  #: as the user gave it

    @property
    def explored(self) -> Density:
        """The density with its gradient, if there is one, even for a kernel that needs none."""
        return self.compiled.with_gradient or self.density

    @property
    def is_discrete(self) -> np.ndarray:
        return self.compiled.target.is_discrete.numpy(force=True)

    @property
    def unswept(self) -> Block:
        """The coordinates that sweeps leave to the kernel, which need a mass matrix."""
        is_unswept = ~self.is_discrete
        for sweep in parts_of(self.sweeps, Sweep):
            is_unswept[sweep.block.columns] = False
        return Block.where(is_unswept)


def default_schedule(
    config: WarmupConfig, chain: ChainState, uses_gradient: bool, fits_tails: bool
) -> Schedule:
    """Explore the posterior, give the transition a mass matrix, and then tune the transition."""
    if not config.unswept.spans:
        return _first_window, check_arithmetic, *tuning(config, uses_gradient)
    adopt = partial(adopt_estimate, transition=chain.transition, density=config.density)
    own, (windows, *choice) = chain.transition, tuning(config, uses_gradient)
    tune = adopt, *tail_moves(config) * fits_tails, windows
    if not _can_learn_coordinates(config, chain):
        return *exploration(config, chain.state, own), *tune, *choice
    # Without a gradient, the cost of a poor fit grows faster with the dimension.
    weight = constants.UNSEEN_COST * (1 if uses_gradient else 1 + len(chain.state.position) / 4)
    return (
        *exploration(config, chain.state, own, weight),
        may_borrow,
        partial(start_learning, own=own, weight=weight),
        may_lend,
        *tune,
        *[partial(learn_again, density=config.explored, own=own, tune=tune)] * uses_gradient,
        *choice,
    )


def exploration(
    config: WarmupConfig, start: State, own: Transition | None = None, weight: float = 0.0
) -> Schedule:
    """The stages that leave the chain in the bulk, with an estimate of the mass matrix."""
    density, sweeps = config.explored, config.sweeps
    initial = InitialWindows(constants.INITIAL_DRAWS_PER_STEP * config.steps)
    retry = partial(_restart_if_misled, density=config.density, start=start, initial=initial)
    return (
        partial(start_exploring, density=density, sweeps=sweeps, block=config.unswept, own=own),
        initial,
        *[retry] * (density is not config.density and not sweeps),
        partial(multistart, starts=config.starts),
        drop_walks,
        check_arithmetic,  # before the slow windows, which would be very slow without a remedy
        SlowWindows(weight=weight),
    )


def tail_moves(config: WarmupConfig) -> Schedule:
    """The stage that adds a move for any heavy tails that the slow windows have shown."""
    return (partial(_add_tail_moves, density=config.density),)


def tuning(config: WarmupConfig, uses_gradient: bool) -> Schedule:
    """The stages that tune the chain's own transition, and its thinning unless that is given."""
    length = max(config.steps // 4, min(config.steps, 100), 20)
    windows = FinalWindows(
        length, config.thinning or constants.MAX_THINNING, config.is_discrete, uses_gradient
    )
    choice = [partial(choose_thinning, uses_gradient=uses_gradient)] * (config.thinning is None)
    return windows, *choice


def adopt_estimate(
    runner: Runner, chain: ChainState, transition: Transition, density: Density
) -> ChainState:
    """Hand the chain from the explorer to its own transition."""
    state = density(chain.state.position)
    fit, coordinates = estimate_of(chain), chain.warmup.coordinates
    chain = chain.noting(promised_cost=effective_draw_cost(chain))
    if coordinates is None:
        return chain._replace(transition=hooks.fitted(transition, fit), state=state)
    transition = in_coordinates(transition, coordinates, fit, state.position)
    return chain._replace(transition=transition, state=state)


def finish(runner: Runner, chain: ChainState, thinning: int | None) -> ChainState:
    """Freeze the tuning. Every schedule ends so. ``thinning`` is None to keep the chain's."""
    transition = hooks.frozen(chain.transition)
    chain = chain._replace(transition=transition, thinning=thinning or chain.thinning)
    return check_arithmetic(runner, chain).noting(
        explorer=None, fit=None, coordinates=None, draws=None
    )


def check_arithmetic(runner: Runner, chain: ChainState) -> ChainState:
    """Raise ``Restart`` if the density needs a remedy where the chain has got to."""
    positions, compiled = last_positions(chain).flip(0)[:: constants.CHECKED_EVERY], runner.compiled
    if compiled.with_gradient:
        compiled.check_gradient(positions)
    compiled.check_rounding(positions)
    return chain


def last_positions(chain: ChainState) -> Tensor:
    """Some positions from the last window, ending where the chain now is."""
    position, earlier = chain.state.position[None], chain.warmup.last_positions
    return torch.cat([position.new_tensor(earlier), position]) if len(earlier) else position


def _can_learn_coordinates(config: WarmupConfig, chain: ChainState) -> bool:
    is_smooth = config.compiled.with_gradient is not None and not config.is_discrete.any()
    is_free = takes_coordinates(chain.transition, len(chain.state.position))
    return is_smooth and is_free and config.steps >= constants.LEAST_STEPS_TO_LEARN


def _restart_if_misled(
    runner: Runner, chain: ChainState, density: Density, start: State, initial: Stage
) -> ChainState:
    """Explore again without the gradient if that proves wrong, for a kernel that needs none.

    At the start, one steep coordinate may have hidden that another's gradient is missing.
    """
    compiled, state = runner.compiled, chain.state
    direction = estimate_of(chain).metric.colour(compiled.direction.numpy(force=True))
    if not compiled.gradient_fault(state, state.position.new_tensor(direction)):
        return chain
    return run_stages(
        runner, start_exploring(runner, chain._replace(state=start), density), initial
    )


def _first_window(runner: Runner, chain: ChainState) -> ChainState:
    return run_window(runner, chain, chain.warmup.steps)[0]


def _add_tail_moves(runner: Runner, chain: ChainState, density: Density) -> ChainState:
    transition = with_stretches(chain.transition, density, estimate_of(chain), chain.state.position)
    return chain._replace(transition=transition)
