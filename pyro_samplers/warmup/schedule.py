"""The phases of warm-up in order, and how long each may take."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..chains.chain import Chain, Trace
from ..chains.verification import spaced
from ..geometry import Fit
from ..transitions import MALA, Block, Density, KineticLangevin, NoUTurn, Transition, adapt
from ..transitions.state import parts_of
from ..transitions.sweep import Sweep
from .alternating import AlternatingExplorer
from .explore import Explorer
from .settle import MAX_THINNING, affordable_thinning, settle, thinning_for
from .tails import with_stretches

_CELLS_SHOWN_PER_ROUND = 2**17
_CHECKED_EVERY = 5


class Means(NamedTuple):
    """What one chain's warm-up has to work with."""

    steps: int
    own: Density  #: the density of the chain's transition
    with_gradient: Density | None = None
    sweeps: Transition | None = None  #: for the discrete sites, if there are continuous ones too
    rivals: Tensor = torch.empty(0)  #: other starts
    stretches: bool = False  #: whether to add a walk for heavy tails


class WarmUp:
    """The work grows with ``steps``, up to what a fit can use, but follows the chain's needs.

    A subclass overrides ``_prepare``, which leaves the chain with a transition fit to be tuned.
    """

    def __init__(self, chain: Chain, means: Means) -> None:
        self.chain, self.means, self.steps = chain, means, means.steps
        self.draws_made = 0
        self.autocorrelation_time = 0.0  #: of the tuned transition
        self.strays: list[np.ndarray] = []  #: positions at which there may be other modes
        self._transition_cost = 1.0  # in evaluations, over the last round
        self._values: list[np.ndarray] = []
        self._positions = np.empty((0, len(chain.state.position)))

    @np.errstate(all="ignore")  # early rounds may overflow, and their fits are then passed over
    def run(self, thinning: int | None) -> None:
        self._prepare()
        chain, count = self.chain, max(self.steps // 4, min(self.steps, 100), 20)
        self.autocorrelation_time = settle(chain, self._round, count, thinning or MAX_THINNING)
        wanted = thinning_for(self.autocorrelation_time, self._uses_gradient())
        chain.thinning = thinning or min(wanted, affordable_thinning(self._transition_cost))

    def draws(self) -> np.ndarray:
        """Values from all the rounds in order, ending where the chain now is."""
        return np.concatenate([*self._values, self.chain.state.values.numpy(force=True)[None]])

    def last_positions(self) -> Tensor:
        """Some from the last round, ending where the chain now is."""
        position = self.chain.state.position
        return torch.cat([position.new_tensor(self._positions), position[None]])

    def check_arithmetic(self) -> None:
        """Raise ``Restart`` if the density needs a remedy where the chain has got to."""
        positions, problem = self.last_positions().flip(0)[::_CHECKED_EVERY], self.chain.problem
        if self.means.with_gradient:
            problem.check_gradient(positions)
        problem.check_rounding(positions)

    def _prepare(self) -> None:
        chain, transition = self.chain, self.chain.transition
        if not self._unswept().any():
            self._round(self.steps)
            return self.check_arithmetic()
        own, fit = self.means.own, self._explore()
        chain.transition = self._fitted(transition, fit)
        chain.take_density(own)
        if self.means.stretches:
            chain.transition = with_stretches(chain.transition, own, fit, chain.state.position)

    def _unswept(self) -> np.ndarray:
        """Whether each coordinate is one that sweeps leave to the kernel, which needs a fit."""
        unswept = ~self.chain.problem.target.is_discrete.numpy(force=True)
        for sweep in parts_of(self.means.sweeps, Sweep):
            unswept[sweep.block.columns] = False
        return unswept

    def _uses_gradient(self) -> bool:
        parts = [parts_of(self.chain.transition, kind) for kind in (KineticLangevin, MALA, NoUTurn)]
        return any(map(any, parts)) or self.means.own is self.means.with_gradient

    def _fitted(self, transition: Transition, fit: Fit) -> Transition:
        return adapt(transition, "fitted", fit)

    def _explore(self) -> Fit:
        steps, own, with_gradient, sweeps, rivals, _ = self.means
        chain, start = self.chain, self.chain.state
        block = None if sweeps is None else Block.where(self._unswept())

        def scout(density: Density) -> tuple[Explorer, Fit]:
            chain.state = start
            explorer = (
                AlternatingExplorer(chain, self._round, density, sweeps, block)
                if sweeps and block
                else Explorer(chain, self._round, density)
            )
            return explorer, explorer.scout(chain.state, budget=4 * steps)

        explorer, fit = scout(with_gradient or own)
        if with_gradient and own is not with_gradient and not block and self._misled(fit):
            explorer, fit = scout(own)
        fit = explorer.challenge(fit, rivals, budget=2 * steps)
        self.strays = explorer.strays
        self.check_arithmetic()  # before the long rounds, which would be very long without it
        # A gradient by differences costs an evaluation for each dimension.
        share = steps // (10 if explorer.has_gradient else 20)
        count = max(share, min(steps, 24 + min(explorer.size, 150) // 2), 12)
        fit = explorer.refine(fit, [count, 3 * count])
        return fit._replace(columns=block.columns) if block else fit

    def _misled(self, fit: Fit) -> bool:
        """At the start, one steep coordinate may have hidden that another's gradient is missing."""
        problem, state = self.chain.problem, self.chain.state
        direction = fit.metric.colour(problem.direction.numpy(force=True))
        return bool(problem.gradient_fault(state, state.position.new_tensor(direction)))

    def _round(self, count: int) -> Trace:
        trace = self.chain.run(count)
        values = trace.states.values
        self.draws_made += count
        self._positions = spaced(trace.states.position)
        self._transition_cost = trace.stats.evaluations.mean() / self.chain.thinning
        self._values.append(values[:: values.size // _CELLS_SHOWN_PER_ROUND + 1].copy())
        return trace
