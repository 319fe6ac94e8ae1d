"""The ways in which a proof moves its chains.

"native" and "torch" are the back ends, one step after another. "batch" is the torch back end under
``vmap``, which moves thousands of chains for the price of a few.
"""

from typing import Any, NamedTuple

import torch

from pyro_samplers.chains.runner import Runner
from pyro_samplers.kernels import chain as chains
from pyro_samplers.kernels.sampler import build_sampler
from pyro_samplers.particles.samplers import BatchedFills
from tests.proof import samplers
from tests.proof.effort import sized

#: Those with draws enough to see a small fault.
POWERFUL = sized(["native"], ["native", "batch"])
WAYS = [*POWERFUL, "torch"]
WARM_UP = {"native": 300, "batch": 100, "torch": 0}


def warmed_up(make_kernel, args, way, thinning):
    """A plan, a chain that has warmed up, and a runner that goes on with its random numbers."""
    backend = "native" if way == "native" else "torch"
    kernel = make_kernel(samplers.model, backend=backend, thinning=thinning)
    sampler = build_sampler(kernel, args, {})
    chain = chains.warmed_up(sampler, chains.init(sampler, None, WARM_UP[way]))
    runner = Runner(sampler.plan.compiled)
    runner.random_state = chain.random_state
    return sampler.plan, chain, runner


class Batched(NamedTuple):
    """Lets ``vmap`` draw from torch's distributions, as the proposals here do."""

    inner: Any

    def step(self, state):
        with BatchedFills(torch.zeros_like(state.log_density)):
            inner, state, stats = self.inner.step(state)
        return Batched(inner), state, stats
