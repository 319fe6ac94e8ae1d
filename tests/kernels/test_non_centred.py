"""The walk that rescales latents along with those that set their scales."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import MetropolisHastings
from pyro_samplers.target import ModelTarget
from pyro_samplers.target.hierarchy import Hierarchy
from pyro_samplers.transitions.non_centred import NonCentredMove
from tests.checks import Biased, assert_probability
from tests.running import Y, draws_of, mean_and_rate, run


def nested():
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    scales = pyro.sample("scales", dist.LogNormal(torch.zeros(2), spread).to_event(1))
    factor = pyro.sample("factor", dist.LKJCholesky(2))
    with pyro.plate("groups", 3):
        tril = scales[:, None] * factor
        pyro.sample("effects", dist.MultivariateNormal(mu.expand(2), scale_tril=tril))
        pyro.sample("noise", dist.StudentT(4.0, mu, spread))


def hierarchy_of(model, *args, sites=None):
    target = ModelTarget(model, args)
    position = target.draw_start()
    return Hierarchy(target, sites or tuple(target.unconstrained.shapes), position), position


def test_it_finds_which_sites_set_scales():
    hierarchy, _ = hierarchy_of(nested)
    assert hierarchy.scaled == {"scales", "effects", "noise"}
    assert hierarchy.drivers == ["factor", "scales", "spread"]
    assert hierarchy_of(nested, sites=("noise", "spread"))[0].scaled == {"noise"}
    assert not hierarchy_of(nested, sites=("noise", "mu"))[0].drivers
    assert not hierarchy_of(mean_and_rate, Y)[0].drivers


def test_the_way_back_is_exact_in_a_float32_model():
    hierarchy, position = hierarchy_of(nested)
    standard, _ = hierarchy.standardise(position)
    assert not torch.allclose(standard, position)
    torch.testing.assert_close(hierarchy.restore(standard), position, rtol=1e-12, atol=1e-12)


def test_the_volume_is_the_jacobians():
    torch.set_default_dtype(torch.float64)
    hierarchy, position = hierarchy_of(nested)
    standard, log_volume = hierarchy.standardise(position)
    jacobian = torch.autograd.functional.jacobian(hierarchy.restore, standard)
    torch.testing.assert_close(jacobian.slogdet()[1], log_volume)


def correlated_funnel():
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    covariance = v.exp() * (torch.eye(4) + 1)
    pyro.sample("x", dist.MultivariateNormal(torch.ones(4), covariance))


def assert_reaches_the_neck():
    mcmc = run(MetropolisHastings(correlated_funnel), draws=2000, warmup=1000)
    assert_probability(draws_of(mcmc, "v") < -3.0, (1 - math.erf(0.5**0.5)) / 2)


def test_it_reaches_the_neck():
    assert_reaches_the_neck()


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
def test_without_the_volume_it_is_biased(monkeypatch):
    class Faulty(NonCentredMove):
        def log_density(self, proposed, current):
            return super().log_density(proposed, current) * 0.9

    monkeypatch.setattr("pyro_samplers.proposals.non_centred.NonCentredMove", Faulty)
    with pytest.raises(Biased):
        assert_reaches_the_neck()


def test_a_failed_factorisation_is_a_rejection():
    def model():
        r = pyro.sample("r", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.MultivariateNormal(torch.zeros(2), r + (1 - r) * torch.eye(2)))

    mcmc = run(MetropolisHastings(model, backend="torch", thinning=4), draws=30, warmup=0)
    assert (draws_of(mcmc, "r").abs() < 1).all()
