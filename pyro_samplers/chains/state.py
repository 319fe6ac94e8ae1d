"""The immutable state of a chain, which is all that it needs to go on."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..geometry import Coordinates, Fit
from ..target import Layout
from ..transitions import State
from .history import History


class Warmup(NamedTuple):
    """How far a chain's warm-up has got, and what it has found."""

    steps: int = 0  #: the ``warmup_steps`` of the run, which scale the windows
    schedule: tuple[Any, ...] = ()  #: the stages still to come, from ``pyro_samplers.warmup``
    draws_made: int = 0
    evaluations: float = 0.0  #: that those draws took
    explorer: Any = None  #: what moves the chain until its own transition has a mass matrix
    fit: Fit | None = None  #: the latest estimate of the mass matrix, with its draws
    coordinates: Coordinates | None = None  #: learned ones, if they beat the model's own
    other_modes: tuple[np.ndarray, ...] = ()  #: positions at which there may be some
    autocorrelation_time: float = 0.0  #: in transitions, over the last window that measured it
    transition_cost: float = 1.0  #: in evaluations, over the last window
    promised_cost: float = 0.0  #: of an effective draw, when the explorer handed over
    delivered_cost: float = 0.0  #: the same in the first of the final windows, which is as short
    draws: State | None = None  #: some from the last of the final windows, in NumPy
    last_positions: np.ndarray = np.empty((0, 0))  #: a few from the last window
    last_values: np.ndarray = np.empty((0, 0))  #: the same on the sites' own scale
    values: tuple[np.ndarray, ...] = ()  #: draws that the driver has not taken yet

    @property
    def steps_done(self) -> int:
        """The progress to show. The last step waits for the end of the schedule."""
        return min(self.draws_made, max(self.steps - 1, 0)) if self.schedule else self.steps


class ChainState(NamedTuple):
    """A chain's position, tuning and random state between two draws."""

    transition: Any
    state: State
    thinning: int = 1
    random_state: Any = None  #: as ``Runner.random_state`` gives it
    warmup: Warmup = Warmup()
    history: History = History(np.empty(0, dtype=object))

    @staticmethod
    def new(transition: Any, state: State, layout: Layout, warmup_steps: int) -> ChainState:
        """A chain that has yet to warm up. ``layout`` is that of the target's positions."""
        history = History.empty(layout)
        return ChainState(transition, state, warmup=Warmup(warmup_steps), history=history)

    def noting(self, **findings: Any) -> ChainState:
        """The chain with some fields of its ``warmup`` replaced."""
        return self._replace(warmup=self.warmup._replace(**findings))
