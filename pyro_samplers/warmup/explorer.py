"""What moves a chain until there is a mass matrix for the kernel's own transition.

That is generalised HMC, or a random walk if the density has no gradient. Discrete coordinates are
swept before each of its moves. Until the bulk is found it borrows the kernel's walks in non-centred
coordinates, without which a chain takes very long to leave a funnel's neck.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..chains.runner import Runner
from ..chains.state import ChainState
from ..geometry import Metric, as_torch
from ..transitions import (
    Block,
    Composition,
    Conditional,
    Density,
    GeneralisedHMC,
    Metropolis,
    State,
    Stats,
    StepSize,
    Transition,
    WithinGibbs,
    hooks,
    scalar,
)
from ..transitions.reparameterised import Interweaving, Reparameterised, TransformedDensity
from ..transitions.state import map_parts, parts_of
from . import constants
from .differences import ProbingWalk


class Alternating(NamedTuple):
    """Sweeps, and then a move of the continuous block that leaves its gradient in the state."""

    sweeps: Transition
    within: WithinGibbs

    def step(self, state: State) -> tuple[Alternating, State, Stats]:
        sweeps, state, swept = self.sweeps.step(state._replace(gradient=state.position[:0]))
        within, state, stats = self.within.step_with_gradient(state)
        return Alternating(sweeps, within), state, swept.plus(stats)


class Explorer(NamedTuple):
    """The density that is explored, and the coordinates that the *mover* moves in it."""

    density: Density  #: of whole positions
    has_gradient: bool
    block: Block
    is_discrete: np.ndarray | None  #: for each coordinate; None if there are no sweeps
    walks: Transition | None = None  #: that follow each move
    walk_count: int = 1

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.block.spans)

    @property
    def columns(self) -> np.ndarray | None:
        """Those of the block, or None if it is the whole position."""
        return None if self.is_discrete is None else self.block.columns

    def mover(self, chain: ChainState) -> Any:
        if self.is_discrete is not None:
            return chain.transition.within.inner
        return chain.transition.own if self.walks else chain.transition

    def with_mover(self, chain: ChainState, mover: Any) -> ChainState:
        if self.is_discrete is not None:
            sweeps, within = chain.transition
            mover = Alternating(hooks.tuned(sweeps, None), within._replace(inner=mover))
        elif self.walks:
            mover = Interweaving(mover, self.walks, scalar(self.walk_count))
        return chain._replace(transition=mover)

    def new_mover(self, chain: ChainState, metric: Metric) -> GeneralisedHMC | ProbingWalk:
        """One with short trajectories, for the initial windows."""
        size, position = self.size, chain.state.position
        metric = as_torch(metric, position.device)
        density = self.density if self.is_discrete is None else chain.transition.within.conditional
        if not self.has_gradient:
            epsilon = StepSize.seeking(2 * size**-0.5, constants.INITIAL_WALK_ACCEPTANCE)
            moves = scalar(constants.WALKS_PER_DIMENSION * size)
            return ProbingWalk(density, metric, epsilon, moves)
        epsilon = StepSize.seeking(size**-0.25, constants.INITIAL_ACCEPTANCE)
        steps = round(constants.INITIAL_TRAJECTORY_LENGTH * size**0.25)
        most = scalar(max(steps, constants.LEAST_INITIAL_STEPS))
        return GeneralisedHMC(density, metric, epsilon, position.new_zeros(size), most)

    def state_at(self, chain: ChainState, part: Tensor) -> State:
        """The state with the block at ``part``, and the rest where the chain is."""
        return self.density(self.block.put(chain.state.position, part))

    def moved_to(self, chain: ChainState, state: State) -> ChainState:
        """A walk's gradient is zero until it takes its first differences."""
        gradient = state.gradient if self.has_gradient else torch.zeros_like(state.position)
        return chain._replace(state=state._replace(gradient=self.block.take(gradient)))


def start_exploring(
    runner: Runner,
    chain: ChainState,
    density: Density,
    sweeps: Transition | None = None,
    block: Block | None = None,
    own: Transition | None = None,
) -> ChainState:
    """Hand the chain to an explorer. With ``sweeps``, it moves only the ``block``.

    ``own`` is the kernel's transition, whose walks it borrows.
    """
    position = chain.state.position
    state = density(position)
    explorer = Explorer(density, len(state.gradient) > 0, Block(((0, len(position)),)), None)
    if sweeps and block:
        is_discrete = runner.compiled.target.is_discrete.numpy(force=True)
        explorer = explorer._replace(block=block, is_discrete=is_discrete)
        within = WithinGibbs(Conditional(density, block, position), None)
        chain = chain._replace(transition=Alternating(sweeps, within))
    elif explorer.has_gradient:
        explorer = explorer._replace(walks=walks_of(own, density))
    return explorer.moved_to(chain, state).noting(explorer=explorer)


def walks_of(own: Transition | None, density: Density) -> Composition | None:
    """The walks in other coordinates that a kernel's transition has, on the given density."""
    walks = tuple(x for x in parts_of(own, Reparameterised) if isinstance(x.inner, Metropolis))
    walks = map_parts(walks, TransformedDensity, lambda x: x._replace(density=density))
    return Composition(walks) if walks else None


def drop_walks(runner: Runner, chain: ChainState) -> ChainState:
    """Go on without the walks, from a typical draw, as a neck's gradients would rule the fit.

    They stay in the transition, so that its compiled code still serves.
    """
    explorer, fit = chain.warmup.explorer, chain.warmup.fit
    if not explorer.walks or fit is None:
        return chain
    typical = fit.positions[np.argsort(fit.log_densities)[len(fit.positions) // 2]]
    state = explorer.state_at(chain, chain.state.position.new_tensor(typical))
    explorer = explorer._replace(walk_count=0)
    chain = explorer.with_mover(chain, explorer.mover(chain))
    return chain._replace(state=state).noting(explorer=explorer)
