"""Proposals that users write, on either scale, whether or not they compile."""

import math
import random
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import SIR, MetropolisHastings, ModelError
from pyro_samplers.proposals import Blocks, Mixture, Proposal, RandomWalk
from tests.checks import assert_posterior
from tests.running import (
    MEAN_AND_RATE,
    NESTED_UNIFORMS,
    Y,
    draws_of,
    each_backend,
    each_driver,
    mean_and_rate,
    nested_uniforms,
    run,
)

GAMMA = {"rate": (1.5, math.sqrt(3) / 2)}


def gamma():
    pyro.sample("rate", dist.Gamma(3.0, 2.0))


class Walk(Proposal):
    symmetric = True

    def sample(self, current):
        return {name: x + torch.randn_like(x) for name, x in current.items()}


class UnconstrainedWalk(Walk):
    unconstrained = True


class WalkInPlace(Walk):
    def sample(self, current):
        return {name: x.add_(torch.randn_like(x)) for name, x in current.items()}


class Drift(Proposal):
    def towards(self, x):
        return dist.Normal(0.5 * x + 1.0, 1.2)

    def sample(self, current):
        return {name: self.towards(x).sample() for name, x in current.items()}

    def log_prob(self, proposed, current):
        return sum(self.towards(x).log_prob(proposed[name]) for name, x in current.items())


class UnconstrainedDrift(Drift):
    unconstrained = True


class Wide(Drift):
    independent = True

    def towards(self, x):
        return dist.Laplace(1.0, 1.5)


class UnconstrainedWide(Wide):
    unconstrained = True


class RateGivenMu(Proposal):
    independent = True

    def sample(self, current):
        return {"rate": dist.LogNormal(0.3 * current["mu"], 1.0).sample()}

    def log_prob(self, proposed, current):
        return dist.LogNormal(0.3 * current["mu"], 1.0).log_prob(proposed["rate"])


class Branching(Proposal):
    def towards(self, current):
        return dist.Normal(current["rate"], 0.7 if current["rate"] < 1 else 2.0)

    def sample(self, current):
        return {"rate": self.towards(current).sample()}

    def log_prob(self, proposed, current):
        return self.towards(current).log_prob(proposed["rate"])


class NumPyNoise(Walk):
    def sample(self, current):
        return {"rate": current["rate"] + np.random.normal(scale=1.5)}


class AllNumPy(Walk):
    def sample(self, current):
        return {"rate": np.random.normal(current["rate"].numpy(), 1.5)}


class RareCoin(Walk):
    """Nearly every recording of it is the same."""

    def __init__(self, toss):
        self.toss = toss

    def sample(self, current):
        return {"rate": current["rate"] + (5.0 if self.toss() else 1.0) * torch.randn(())}


class PyroNoise(Walk):
    def sample(self, current):
        return {"rate": pyro.sample("noise", dist.Normal(current["rate"], 1.5))}


@pytest.mark.parametrize(
    ("kernel_class", "proposal"),
    [
        (MetropolisHastings, Walk()),
        (MetropolisHastings, UnconstrainedWalk()),
        (MetropolisHastings, WalkInPlace()),
        (MetropolisHastings, Drift()),
        (MetropolisHastings, UnconstrainedDrift()),
        (MetropolisHastings, Mixture([Drift(), UnconstrainedWalk()])),
        (MetropolisHastings, Blocks({"rate": RateGivenMu()}, rest=RandomWalk())),
        (MetropolisHastings, Wide()),
        (SIR, Wide()),
        (SIR, UnconstrainedWide()),
        (SIR, Blocks({"rate": RateGivenMu()})),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_written_in_torch_it_runs_natively(kernel_class, proposal):
    kernel = kernel_class(mean_and_rate, proposal=proposal)
    assert_posterior(run(kernel, Y), MEAN_AND_RATE)
    assert kernel.backend == "native", kernel.backend_reason


@pytest.mark.parametrize("proposal", [Walk(), UnconstrainedDrift()], ids=["own", "unconstrained"])
def test_support_that_moves(proposal):
    assert_posterior(run(MetropolisHastings(nested_uniforms, proposal=proposal)), NESTED_UNIFORMS)


@pytest.mark.parametrize("proposal_class", [Branching, NumPyNoise, AllNumPy])
def test_what_does_not_compile_runs_in_torch(proposal_class):
    kernel = MetropolisHastings(gamma, proposal=proposal_class())
    assert_posterior(run(kernel, draws=1200, warmup=0, initial_params={"rate": 0.0}), GAMMA)
    assert kernel.backend == "torch" and "cannot be compiled" in kernel.backend_reason
    with pytest.raises(ModelError, match='backend="native" failed'):
        run(MetropolisHastings(gamma, proposal=proposal_class(), backend="native"))


@pytest.mark.parametrize(
    "toss",
    [
        lambda: random.random() < 1e-4,
        lambda: np.random.rand() < 1e-4,
        partial(np.random.default_rng(0).binomial, 1, 0.1),
    ],
    ids=["Python", "NumPy", "own generator"],
)
def test_coin_tossed_outside_torch_is_not_frozen_into_native_code(toss):
    kernel = MetropolisHastings(gamma, proposal=RareCoin(toss))
    run(kernel, draws=1, warmup=0)
    assert kernel.backend == "torch"


@each_driver
def test_pyro_sample_in_a_proposal_is_only_noise(driver):
    kernel = MetropolisHastings(gamma, proposal=PyroNoise())
    assert_posterior(run(kernel, draws=1000, driver=driver), GAMMA)


def test_changed_attribute_is_not_hidden_by_compiled_code():
    class Scaled(Walk):
        def sample(self, current):
            return {"rate": current["rate"] + self.scale * torch.randn(())}

    proposal, longest = Scaled(), []
    for proposal.scale in 1.0, 1e-3:
        mcmc = run(MetropolisHastings(gamma, proposal=proposal), draws=30, warmup=0)
        longest.append(draws_of(mcmc, "rate").diff().abs().max())
    assert longest[0] > 0.1 and longest[1] < 0.01


@each_backend
@pytest.mark.parametrize(
    ("drawn", "message"),
    [
        (torch.ones(()), "must return a dict"),
        ({"mu": 1.0}, "does not propose 'rate'.*Blocks"),
        ({"mu": 1.0, "rate": 1.0, "rat": 1.0}, "proposes 'rat'.*'mu', 'rate'"),
        ({"mu": torch.ones(2), "rate": 1.0}, r"shape \(2,\) for site 'mu'.*shape \(\)"),
    ],
)
def test_bad_draw_is_explained(backend, drawn, message):
    class Faulty(Walk):
        def sample(self, current):
            return drawn

    with pytest.raises(ValueError, match=message):
        run(MetropolisHastings(mean_and_rate, proposal=Faulty(), backend=backend), Y, warmup=0)


@each_backend
def test_missing_log_prob_is_explained(backend):
    class Forgetful(Walk):
        symmetric = False

    with pytest.raises(ValueError, match="Forgetful has no log_prob.*symmetric = True"):
        run(MetropolisHastings(gamma, proposal=Forgetful(), backend=backend), warmup=0)
