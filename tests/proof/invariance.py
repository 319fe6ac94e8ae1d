"""Exact draws from the target must still be so after a few transitions."""

from functools import partial

import torch

from pyro_samplers.compiler import call_stacked, repeat, scan
from pyro_samplers.transitions import Stats, scalar
from pyro_samplers.transitions.state import ZERO, advance
from tests.checks import assert_mean
from tests.proof import samplers
from tests.proof.effort import least_ess, sized
from tests.proof.ways import Batched, warmed_up

TRIALS, SUCCESSES = 1, torch.tensor(1.0)
# Each member of a batch moves several draws. The first only part its memory from the others'.
MOVED, DROPPED = 5, 2


def assert_invariant(make_kernel, with_count, way, is_costly=False):
    count = {
        "native": sized(20_000, 1_000_000),
        "batch": MOVED * (5000 if is_costly else 40_000),
        "torch": sized(1, 4) * (60 if is_costly else 100),
    }[way]
    plan, chain, runner = warmed_up(make_kernel, (with_count, TRIALS, SUCCESSES), way, thinning=1)
    starts, steps = _exact_positions(with_count, count), scalar(1 if way == "torch" else 3)
    if way == "batch":
        starts = starts.unflatten(0, (-1, MOVED))
        member = partial(_from_each, plan.density, steps)
        ends = runner.call(call_stacked, member, Batched(chain.transition), starts)
        starts, ends = (x[:, DROPPED:].flatten(0, 1) for x in (starts, ends))
    else:
        ends = runner.call(_from_each, plan.density, steps, chain.transition, starts)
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


def _from_each(density, steps, transition, starts):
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
