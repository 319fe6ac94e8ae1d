"""The sweep that updates a plate's continuous elements at once."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import SIR, MetropolisHastings
from pyro_samplers.chains.runner import Runner
from pyro_samplers.driver.checkpoint.chains import chain_from, chain_record
from pyro_samplers.geometry import Diagonal, Fit
from pyro_samplers.kernels import chain as chains
from pyro_samplers.kernels import plates
from pyro_samplers.kernels.plates import plate_sweep
from pyro_samplers.kernels.sampler import build_sampler
from pyro_samplers.transitions import Block, hooks, scalar
from pyro_samplers.transitions.state import parts_of
from pyro_samplers.transitions.sweep import PlateSweep
from pyro_samplers.transitions.windows import Continuous
from tests.checks import Biased, assert_mean, assert_moments
from tests.proof.invariance import _features, _from_each
from tests.running import draws_of, run

SIZE = 6


def two_levels():
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("groups", SIZE):
        pyro.sample("x", dist.Normal(mean, 1.0))


def two_level_draws(count):
    mean = torch.randn(count, 1, dtype=torch.float64)
    return torch.cat([mean, mean + torch.randn(count, SIZE)], 1)


def sweep_for(model):
    plan = build_sampler(MetropolisHastings(model), (), {}).plan
    x = two_level_draws(100).numpy()
    gradients = np.c_[(x[:, 1:] - x[:, :1]).sum(1) - x[:, 0], x[:, :1] - x[:, 1:]]
    fit = Fit(x, gradients, np.zeros(len(x)), Diagonal(x.std(0)), 1.0)
    return plan, plate_sweep(plan.compiled, Block(((0, SIZE + 1),)), fit, plan.example)


def assert_invariant(plan, transition):
    starts, runner = two_level_draws(20_000), Runner(plan.compiled)
    ends = runner.call(_from_each, plan.density, scalar(2), hooks.frozen(transition), starts)
    assert (ends != starts).double().mean() > 0.3
    assert_mean((_features(ends) - _features(starts))[None], 0.0, "change in the features")


def test_the_elements_are_one_group_and_the_target_is_invariant():
    plan, part = sweep_for(two_levels)
    assert part.sweep.groups.membership.tolist() == [-1] + [0] * SIZE
    assert_invariant(plan, part)


def test_a_wrong_group_leaves_the_target_invariant_too():
    plan, part = sweep_for(two_levels)
    groups = part.sweep.groups._replace(membership=torch.zeros(SIZE + 1, dtype=torch.int64))
    assert_invariant(plan, part._replace(sweep=part.sweep._replace(groups=groups)))


class AlwaysCentred(Continuous):
    """A planted fault: the current value's place in its window is not random."""

    def draw(self, current):
        place, spacing = super().draw(current)
        return place * 0 + 1, spacing


def test_a_planted_fault_is_found():
    plan, part = sweep_for(two_levels)
    sweep = part.sweep._replace(window=AlwaysCentred(*part.sweep.window))
    with pytest.raises(Biased):
        assert_invariant(plan, part._replace(sweep=sweep))


def test_elements_that_share_a_term_get_no_sweep():
    def tied():
        x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([SIZE + 1]).to_event(1))
        pyro.sample("y", dist.Normal(x.sum(), 1.0), obs=torch.tensor(0.0))

    assert sweep_for(tied)[1] is None


def skewed():
    """No Student-t fits so many skewed elements, and ``detach`` spoils the gradient."""
    with pyro.plate("groups", 40):
        x = pyro.sample("x", dist.Gamma(0.7, 1.0))
        pyro.factor("nothing", x - x.detach())


@pytest.mark.parametrize("kernel_class", [MetropolisHastings, SIR])
def test_a_slow_model_with_no_gradient_is_swept(kernel_class):
    mcmc = run(kernel_class(skewed), draws=2000, warmup=1000)
    (chain,) = mcmc._chains.states
    assert any(parts_of(chain.transition, PlateSweep))
    assert_moments(draws_of(mcmc, "x"), 0.7, 0.7**0.5)


def test_a_quick_model_is_not_even_probed():
    def gaussian():
        pyro.sample("x", dist.Normal(0.0, 1.0).expand([40]).to_event(1))

    sampler = build_sampler(MetropolisHastings(gaussian), (), {})
    chains.warmed_up(sampler, chains.init(sampler, None, 1000))
    assert "terms" not in vars(sampler.plan.compiled)


def test_a_stored_chain_goes_on_with_its_sweep(monkeypatch):
    monkeypatch.setattr(plates, "is_wasteful", lambda chain, weight: True)

    def started():
        pyro.set_rng_seed(0)
        sampler = build_sampler(MetropolisHastings(skewed), (), {})
        return sampler, chains.init(sampler, None, 200)

    (first, chain), (second, fresh) = started(), started()
    chain = chains.warmed_up(first, chain)
    stored = chain_from(chain_record(chain, first), second, fresh)
    assert any(parts_of(stored.transition, PlateSweep))
    expected, found = (
        chains.sample(sampler, x, 5, Runner(sampler.plan.compiled))[1]
        for sampler, x in ((first, chain), (second, stored))
    )
    np.testing.assert_array_equal(found, expected)
