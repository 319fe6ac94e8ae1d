"""Runs transitions and other pure functions on a back end, with one chain's random numbers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from ..compiler import Stream, repeat, scan, spare_threads
from ..target import PYRO_LOCK
from ..transitions import State, Stats, scalar
from ..transitions.state import advance
from .compiled_model import CompiledModel
from .history import Trace
from .state import ChainState

_MOST_DRAWS_PER_CALL = 256
_MOST_CELLS_PER_CALL = 2**17
_SCALARS = 2 + len(Stats._fields)
_BLAS_LOCK = threading.Lock()
_limits: list[tuple[int, Any]] = []  # for each open context, BLAS's former threads and its limit


class Runner:
    """A model's back end with a random number generator, which is all that it changes."""

    def __init__(self, compiled: CompiledModel, seed: int = 0) -> None:
        self.compiled, self.stream = compiled, Stream(seed)
        self._torch_generator = None if compiled.native else torch.Generator().manual_seed(seed)

    @property
    def random_state(self) -> dict[str, Any]:
        """The generator's state, as plain values and a tensor."""
        state: Any = self.stream.generator.bit_generator.state
        words = [*state["state"]["state"].tolist(), state["has_uint32"], state["uinteger"]]
        generator = self._torch_generator
        return {"sfc64": words, "torch": None if generator is None else generator.get_state()}

    @random_state.setter
    def random_state(self, state: dict[str, Any]) -> None:
        *words, has_half, half = state["sfc64"]
        self.stream.generator.bit_generator.state = {
            "bit_generator": "SFC64",
            "state": {"state": np.array(words, dtype=np.uint64)},
            "has_uint32": has_half,
            "uinteger": half,
        }
        if self._torch_generator is not None and state["torch"] is not None:
            self._torch_generator.set_state(state["torch"])
        elif self._torch_generator is not None:  # the chain ran natively until now
            self._torch_generator.manual_seed(words[0])

    def run(self, chain: ChainState, count: int) -> tuple[ChainState, Trace]:
        """Make ``count`` draws. They do not depend on how they are split into calls."""
        blocks, most = [], capacity(chain)
        for done in range(0, count, most):
            size = min(most, count - done)
            chain, rows = after_block(chain, self.call(*block_call(chain, size)), size)
            blocks.append(rows)
        return chain, trace_of(chain, blocks[0] if len(blocks) == 1 else np.concatenate(blocks))

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a pure function."""
        with _drawing_from(self._torch_generator, self.compiled.target.device):
            return self.compiled.run(function, *args, stream=self.stream)


def capacity(chain: ChainState) -> int:
    """The most draws that one call makes."""
    cells = len(chain.state.position) + len(chain.state.values)
    return max(1, min(_MOST_DRAWS_PER_CALL, _MOST_CELLS_PER_CALL // cells))


def block_call(chain: ChainState, count: int) -> tuple[Any, ...]:
    """The function and arguments that make up to ``capacity`` draws."""
    carry = chain.transition, chain.state
    return _draws, carry, scalar(chain.thinning), scalar(count), capacity(chain)


def after_block(chain: ChainState, result: Any, count: int) -> tuple[ChainState, np.ndarray]:
    """The chain at the end of that call, and the call's rows."""
    (transition, state), rows = result
    return chain._replace(transition=transition, state=state), rows.numpy(force=True)[:count]


def trace_of(chain: ChainState, rows: np.ndarray) -> Trace:
    log_density, log_jacobian, *stats = rows[:, :_SCALARS].T
    size, values = len(chain.state.position), rows.shape[1] - len(chain.state.values)
    position, gradient = rows[:, _SCALARS:][:, :size], rows[:, _SCALARS + size : values]
    states = position, log_density, gradient, rows[:, values:], log_jacobian
    return Trace(State._make(states), Stats._make(stats))


@contextmanager
def one_blas_thread(cores: int | None = None) -> Iterator[None]:
    """A context for running chains, in which BLAS starts no threads of its own.

    Native code shares its large operations among the ``cores`` of each chain instead. They are at
    most as many as BLAS would have used, so that ``OMP_NUM_THREADS`` and its like still hold.
    """
    with _BLAS_LOCK:  # runs on several threads may leave in any order, so the last one restores
        blas = _blas_libraries()
        most = min([library.num_threads for library in blas.lib_controllers], default=1)
        _limits.append(_limits[0] if _limits else (most, blas.limit(limits=1)))
        most = _limits[0][0]
    try:
        with spare_threads(min(most, cores or most) - 1):
            yield
    finally:
        with _BLAS_LOCK:
            _, limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


@cache
def _blas_libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _draws(carry: Any, thinning: Tensor, count: Tensor, capacity: int) -> Any:
    """Make draws, each as one row, since every tensor that leaves native code has a fixed cost."""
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
    """Lend a chain's state to torch's global generator, which users' code draws from."""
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
    """Seed a device's own generator from the CPU's, for one call."""
    module = torch.get_device_module(device)
    outer = module.get_rng_state(device)
    with module.device(device):
        module.manual_seed(int(torch.randint(2**62, (), device="cpu")))
    try:
        yield
    finally:
        module.set_rng_state(outer, device)
