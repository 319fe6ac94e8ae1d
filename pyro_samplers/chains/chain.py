"""One Markov chain, advanced many transitions at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler import Stream, repeat, scan
from ..target import PYRO_LOCK
from ..transitions import Density, State, Stats, Transition, scalar
from ..transitions.state import advance
from .problem import Problem

_MOST_DRAWS_PER_CALL = 256
_MOST_CELLS_PER_CALL = 2**17
_SCALARS = 2 + len(Stats._fields)


class Trace(NamedTuple):
    """Draws, one in each row. The fields of both parts are NumPy arrays."""

    states: Any  # a State
    stats: Any  # a Stats


class Chain:
    """Its draws depend on its seed alone, however they are split into calls."""

    def __init__(self, problem: Problem, transition: Transition, state: State, seed: int) -> None:
        self.problem, self.transition, self.state = problem, transition, state
        self.thinning = 1
        self.stream = Stream(seed)
        #: If set, it takes the function and arguments of each call, to make it in a batch.
        self.relay: Callable[..., Any] | None = None
        self._torch_generator = None if problem.native else torch.Generator().manual_seed(seed)
        cells = len(state.position) + len(state.values)
        self.capacity = max(1, min(_MOST_DRAWS_PER_CALL, _MOST_CELLS_PER_CALL // cells))

    @property
    def random_state(self) -> dict[str, Any]:
        """As plain values and a tensor. Setting it also undoes a stop."""
        state: Any = self.stream.generator.bit_generator.state
        words = [*state["state"]["state"].tolist(), state["has_uint32"], state["uinteger"]]
        generator = self._torch_generator
        return {"sfc64": words, "torch": None if generator is None else generator.get_state()}

    @random_state.setter
    def random_state(self, state: dict[str, Any]) -> None:
        *words, has_half, half = state["sfc64"]
        self.stream = Stream(0)
        self.stream.generator.bit_generator.state = {
            "bit_generator": "SFC64",
            "state": {"state": np.array(words, dtype=np.uint64)},
            "has_uint32": has_half,
            "uinteger": half,
        }
        if self._torch_generator is not None and state["torch"] is not None:
            self._torch_generator.set_state(state["torch"])

    def run(self, count: int) -> Trace:
        blocks = [
            self._block(min(self.capacity, count - done)) for done in range(0, count, self.capacity)
        ]
        return self.trace_of(blocks[0] if len(blocks) == 1 else np.concatenate(blocks))

    def trace_of(self, rows: np.ndarray) -> Trace:
        log_density, log_jacobian, *stats = rows[:, :_SCALARS].T
        size, values = len(self.state.position), rows.shape[1] - len(self.state.values)
        position, gradient = rows[:, _SCALARS:][:, :size], rows[:, _SCALARS + size : values]
        states = position, log_density, gradient, rows[:, values:], log_jacobian
        return Trace(State._make(states), Stats._make(stats))

    def take_density(self, density: Density) -> None:
        """Evaluate another density where the chain is."""
        args = density, self.state.position
        self.state = self.relay(_evaluate, args) if self.relay else _evaluate(*args)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a pure function on this chain's back end, with this chain's random numbers."""
        return self.relay(function, args) if self.relay else self.call_here(function, *args)

    def call_here(self, function: Callable[..., Any], *args: Any) -> Any:
        with _drawing_from(self._torch_generator, self.problem.target.device):
            return self.problem.run(function, *args, stream=self.stream)

    def block_call(self, count: int) -> tuple[Any, ...]:
        """The function and arguments that make up to ``capacity`` draws."""
        carry = self.transition, self.state
        return _draws, carry, scalar(self.thinning), scalar(count), self.capacity

    def take(self, result: Any, count: int) -> np.ndarray:
        """Move to the end of that call, and return its rows."""
        (self.transition, self.state), rows = result
        return rows.numpy(force=True)[:count]

    def _block(self, count: int) -> np.ndarray:
        return self.take(self.call(*self.block_call(count)), count)


def _evaluate(density: Density, position: Tensor) -> State:
    return density(position)


def _draws(carry: Any, thinning: Tensor, count: Tensor, capacity: int) -> Any:
    """A draw is one row, since each tensor that leaves native code has a fixed cost."""
    device = carry[1].position.device

    def draw(carry: Any) -> Any:
        transition, state, stats = repeat(thinning, advance, (carry[0], carry[1], Stats()))
        sums = [x.to(device, non_blocking=True) for x in stats]
        scalars = torch.stack([state.log_density, state.log_jacobian, *sums])
        return (transition, state), torch.cat(
            [scalars, state.position, state.gradient, state.values]
        )

    return scan(count, capacity, draw, carry)


@contextmanager
def _drawing_from(generator: torch.Generator | None, device: torch.device) -> Iterator[None]:
    """Users' code draws from torch's global generator, so that one takes on the chain's state."""
    if generator is None:
        yield
        return
    with PYRO_LOCK:
        outer = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            with nullcontext() if device.type == "cpu" else _seeded(device):
                yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(outer)


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """A device has a generator of its own, which is seeded for each call from the CPU's."""
    module = torch.get_device_module(device)
    outer = module.get_rng_state(device)
    with module.device(device):
        module.manual_seed(int(torch.randint(2**62, (), device="cpu")))
    try:
        yield
    finally:
        module.set_rng_state(outer, device)
