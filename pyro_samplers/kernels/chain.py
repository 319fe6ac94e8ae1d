"""A chain's life, as ``init``, ``warmup`` and ``sample`` of its immutable state.

What each returns depends on its arguments' values alone. A ``Runner`` only lends the generator.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from ..chains.compiled_model import first_finite
from ..chains.history import Trace
from ..chains.runner import Runner, capacity
from ..chains.state import ChainState
from ..target import PYRO_LOCK
from ..warmup.adaptation import advance_schedule
from ..warmup.schedule import finish
from .plan import Params
from .sampler import Sampler


def init(sampler: Sampler, initial_params: Params | None, warmup_steps: int) -> ChainState:
    """Start a chain. Only this draws from torch's generator, so the rest may run on any thread."""
    kernel, plan, transition = sampler
    with PYRO_LOCK:  # a chain on another thread may be about to borrow the generator
        seed = int(torch.randint(2**62, ()))
    state = first_finite(plan.target, plan.density, plan.posterior.starts(initial_params))
    chain = ChainState.new(transition, state, plan.target.unconstrained, warmup_steps)
    chain = chain._replace(random_state=Runner(plan.compiled, seed).random_state)
    config = plan.warmup_config(warmup_steps, transition)._replace(thinning=kernel.thinning)
    stages = kernel.warmup_schedule(plan, chain, config) if warmup_steps else ()
    return chain.noting(schedule=(*stages, partial(finish, thinning=kernel.thinning)))


def warmup(chain: ChainState, runner: Runner) -> ChainState:
    """Run one window or stage of warm-up. Its draws join those in ``chain.warmup.values``."""
    runner.random_state = chain.random_state
    return advance_schedule(runner, chain)._replace(random_state=runner.random_state)


def sample(
    sampler: Sampler, chain: ChainState, count: int, runner: Runner
) -> tuple[ChainState, np.ndarray]:
    """Make ``count`` draws after warm-up. Returns the chain, and them in the layout ``drawn``."""
    runner.random_state = chain.random_state
    chain, trace = runner.run(chain, count)
    return recorded(sampler, chain, trace, runner)


def recorded(
    sampler: Sampler, chain: ChainState, trace: Trace, runner: Runner
) -> tuple[ChainState, np.ndarray]:
    """The chain with a trace in its history, and the trace's draws, if the kernel lets them be."""
    sampler.kernel.check(chain.transition)
    draws = sampler.plan.completed(trace.states.values, chain.history.length)
    history = chain.history.added(trace)
    return chain._replace(history=history, random_state=runner.random_state), draws


def warmed_up(sampler: Sampler, chain: ChainState) -> ChainState:
    """Run all that is left of warm-up."""
    runner = Runner(sampler.plan.compiled)
    while chain.warmup.schedule:
        chain = warmup(chain, runner)
    return chain.noting(values=())


def warmup_draws(sampler: Sampler, chain: ChainState, count: int) -> Iterator[np.ndarray]:
    """Blocks of ``count`` draws in all, picked evenly from ``chain.warmup.values``."""
    values = np.concatenate([*chain.warmup.values, chain.state.values.numpy(force=True)[None]])
    rows = np.linspace(len(values) - 1, 0, count).astype(int)[::-1]
    for start in range(0, count, capacity(chain)):
        yield sampler.plan.completed(values[rows[start : start + capacity(chain)]])
