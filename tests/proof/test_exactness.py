"""Every exact kernel and proposal passes both proofs, and no planted fault passes either."""

from typing import Any, NamedTuple

import pytest
import torch

import pyro_samplers
from pyro_samplers import SIR, Kernel, MetropolisHastings, proposals
from pyro_samplers.proposals import BaseProposal, Prior, RandomWalk
from pyro_samplers.transitions.state import ONE, Stats, acceptance_of, choose
from tests.checks import Biased
from tests.proof.calibration import assert_calibrated
from tests.proof.invariance import assert_invariant
from tests.proof.samplers import COSTLY, DISCRETE, SAMPLERS, TORCH_ONLY, Stretches, wide
from tests.proof.ways import POWERFUL, WAYS

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")  # of vmap
each_proof = pytest.mark.parametrize("proof", [assert_invariant, assert_calibrated])


@each_proof
@pytest.mark.parametrize(
    ("name", "way"),
    [(name, way) for name in SAMPLERS for way in (["torch"] if name in TORCH_ONLY else WAYS)],
)
def test_is_exact(proof, name, way):
    proof(SAMPLERS[name], name in DISCRETE, way, name in COSTLY)


def test_no_exact_kernel_or_proposal_is_left_out():
    public = {
        name
        for name, member in (vars(pyro_samplers) | vars(proposals)).items()
        if isinstance(member, type) and issubclass(member, Kernel | BaseProposal)
    }
    proved = {part for name in SAMPLERS for part in name.split("-")}
    assert public - proved == {"Kernel", "BaseProposal", "PlainLangevin", "SGLD"}


class Faulty(NamedTuple):
    fault: Any
    inner: Any

    def step(self, state):
        inner, state, stats = self.fault(self.inner, state)
        return Faulty(self.fault, inner), state, stats


class AsIfSymmetric(NamedTuple):
    move: Any

    def propose(self, state):
        return self.move.propose(state)

    def log_density(self, proposed, current):
        return proposed.log_jacobian

    def updated(self, acceptance):
        return self


def drop_hastings_term(metropolis, state):
    return metropolis, *metropolis._replace(move=AsIfSymmetric(metropolis.move)).step(state)[1:]


def drop_jacobian(metropolis, state):
    def density(position):
        state = metropolis.density(position)
        return state._replace(log_density=state.log_density - state.log_jacobian)

    moved, state, stats = metropolis._replace(density=density).step(density(state.position))
    return metropolis._replace(move=moved.move), metropolis.density(state.position), stats


def drop_stretched_volume(metropolis, state):
    proposed = metropolis.density(metropolis.move.propose(state))
    acceptance = acceptance_of(proposed.log_density - state.log_density)
    return metropolis, choose(acceptance, proposed, state), Stats(ONE, acceptance, ONE)


def keep_stale_density(metropolis, state):
    """Several steps are tested against the density from before the first."""
    moved = state
    for _ in range(4):
        metropolis, moved, stats = metropolis.step(moved._replace(log_density=state.log_density))
    return metropolis, metropolis.density(moved.position), stats


def leave_out_current_point(resampling, state):
    impossible = torch.full_like(state.log_density, -torch.inf)
    resampling, state, stats = resampling.step(state._replace(log_density=impossible))
    return resampling, resampling.density(state.position), stats


FAULTS = {
    drop_hastings_term: (MetropolisHastings, {"proposal": wide()}),
    drop_jacobian: (MetropolisHastings, {"proposal": RandomWalk(0.7)}),
    drop_stretched_volume: (Stretches, {}),
    keep_stale_density: (MetropolisHastings, {"proposal": RandomWalk(0.7)}),
    leave_out_current_point: (SIR, {"proposal": Prior(), "num_candidates": 2}),
}


@each_proof
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("way", POWERFUL)
def test_planted_fault_is_caught(proof, fault, way):
    kernel_class, settings = FAULTS[fault]

    class Planted(kernel_class):
        def transition(self, plan):
            return Faulty(fault, super().transition(plan))

    with pytest.raises(Biased):
        proof(lambda model, **options: Planted(model, **settings, **options), False, way)
