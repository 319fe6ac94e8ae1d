"""Exact draws from the target must still be so after a few transitions."""

import torch

from pyro_samplers.compiler import repeat, scan
from pyro_samplers.kernels import Plan
from pyro_samplers.kernels.run import ChainRun
from pyro_samplers.transitions import Stats, scalar
from pyro_samplers.transitions.state import ZERO, advance
from tests.checks import assert_mean
from tests.proof import samplers
from tests.proof.effort import least_ess, sized

TRIALS, SUCCESSES = 1, torch.tensor(1.0)


def assert_invariant(make_kernel, with_count, backend, is_costly=False):
    native = backend == "native"
    kernel = make_kernel(samplers.model, backend=backend, thinning=1)
    plan = Plan(kernel, (with_count, TRIALS, SUCCESSES), {}, None)
    run = ChainRun(plan, None, 200 if native else sized(0, 100))
    run.warm_up()
    count = sized(20_000, 1_000_000) if native else sized(60 if is_costly else 100, 10_000)
    starts = _exact_positions(with_count, count)
    steps = scalar(3 if native else sized(1, 3))
    ends = run.chain.call(_from_each, run.chain.transition, plan.density, starts, steps)
    assert (ends != starts).any(1).double().mean() > 0.1, "the chain hardly moves"
    # Each end is compared with its own start, which cancels the noise that they share.
    changes = _features(ends) - _features(starts)
    assert_mean(changes[None], 0.0, "change in the features", least_ess(count))


def _exact_positions(with_count, count):
    """Simulations that gave the observed data. Sites are in sorted order, and unconstrained."""
    draws, successes = samplers.simulate(with_count, TRIALS, 4 * count)
    draws["scale"] = draws["scale"].log()
    positions = torch.stack([draws[name] for name in sorted(draws)], 1)[successes == SUCCESSES]
    return positions[:count].double()


def _from_each(transition, density, starts, steps):
    """A transition's memory, a momentum or replicas, is independent of the position and goes on."""

    def trial(carry):
        row, transition = carry
        state = density(starts[row.long()[None]][0])
        transition, state, _ = repeat(steps, advance, (transition, state, Stats()))
        return (row + 1, transition), state.position

    return scan(scalar(len(starts)), len(starts), trial, (ZERO, transition))[1]


def _features(positions):
    """Bounded functions of each coordinate and of each pair."""
    bounded = torch.tanh(positions / 2)
    left, right = torch.triu_indices(*bounded.shape[1:] * 2)
    return torch.cat([bounded, bounded[:, left] * bounded[:, right]], 1)
