"""Rounding may lower the density in a funnel's neck, but never raises it."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers.chains.backend import Backend
from pyro_samplers.chains.compiled_model import CompiledModel
from pyro_samplers.target import ModelTarget

FAMILIES = {
    "Gamma": lambda a: dist.Gamma(a, a),
    "InverseGamma": lambda a: dist.InverseGamma(a, a),
    "Beta": lambda a: dist.Beta(2 * a, 2 * a),
    "Dirichlet": lambda a: dist.Dirichlet(2 * a.expand(2)),
}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_huge_concentration_makes_no_false_peak(name, backend):
    def model():
        log_a = pyro.sample("log_a", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("x", FAMILIES[name](log_a.exp()))

    torch.set_default_dtype(torch.float64)
    target, log_a = ModelTarget(model), torch.linspace(15, 60, 91)
    density = CompiledModel(target, torch.zeros(2), Backend.first(backend, target)).density
    found = torch.stack([density(torch.tensor([x, 0.0])).log_density for x in log_a])
    error = found - dist.Normal(0.0, (-log_a / 2).exp()).log_prob(torch.tensor(0.0))
    assert error.max() < 1e-5 and error[log_a < 21].min() > -1e-3


#: Each family, and its unconstrained value and log density at one mean distance from an edge.
SPARSE = {
    "Gamma": (lambda a: dist.Gamma(a, 1.0), -1.0, -1.0),
    "Beta": (lambda a: dist.Beta(a, a), 1.0, -1 - math.log(2)),
    "Dirichlet": (lambda a: dist.Dirichlet(a.expand(2)), -1.0, -1 - math.log(2)),
    "Kumaraswamy": (lambda a: dist.Kumaraswamy(torch.ones(()), a), 1.0, -1.0),
}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", SPARSE)
def test_a_tiny_concentration_keeps_the_slope_of_its_tail(name, backend):
    """The unconstrained value is then exponential with rate a, which a - 1 would round away."""
    family, side, expected = SPARSE[name]

    def model():
        log_a = pyro.sample("log_a", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("x", family(log_a.exp()))

    torch.set_default_dtype(torch.float64)
    target = ModelTarget(model)
    density = CompiledModel(target, torch.zeros(2), Backend.first(backend, target)).density
    for log_a in range(-40, -19, 2):  # further down, torch gives NaN for a Kumaraswamy
        found = density(torch.tensor([log_a, side * math.exp(-log_a)])).log_density
        assert found == pytest.approx(log_a + expected, abs=1e-6)


COUNTS = torch.tensor([3.0, 7.0], dtype=torch.float64)
LIMITS = {
    "BetaBinomial": (lambda a: dist.BetaBinomial(a, 3 * a, 10.0), dist.Binomial(10, 0.25)),
    "DirichletMultinomial": (
        lambda a: dist.DirichletMultinomial(a * COUNTS, 10),
        dist.Multinomial(10, COUNTS),
    ),
    "StudentT": (lambda a: dist.StudentT(a, 5.0, 2.0), dist.Normal(5.0, 2.0)),
}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", LIMITS)
def test_an_overdispersed_likelihood_tends_to_its_limit(name, backend):
    family, limit = LIMITS[name]

    def model():
        log_a = pyro.sample("log_a", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("y", family(log_a.exp()), obs=COUNTS)

    torch.set_default_dtype(torch.float64)
    target = ModelTarget(model)
    density = CompiledModel(target, torch.zeros(1), Backend.first(backend, target)).density
    for log_a in torch.linspace(-3, 60, 22):
        expected = (family(log_a.exp()) if log_a < 16 else limit).log_prob(COUNTS).sum()
        assert density(log_a[None]).log_density == pytest.approx(expected.item(), abs=2e-5)
