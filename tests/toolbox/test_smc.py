"""``smc`` against exact evidence."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import chi2

from pyro_samplers import ModelError, SamplingWarning, smc, to_arviz
from pyro_samplers.particles.path import Path
from pyro_samplers.particles.sequential import _Population
from pyro_samplers.proposals import Fitted
from tests.checks import Biased
from tests.running import Y, normal_mean
from tests.toolbox import conjugate
from tests.toolbox.conjugate import assert_evidence, assert_expectation

pytestmark = pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")


@pytest.fixture
def unbridged(monkeypatch):
    """Shows the tempering's own estimate, which a bridge would replace."""
    monkeypatch.setattr(_Population, "sharpened", lambda self, result: (result, []))


@pytest.mark.parametrize("size", [1, 10, 50])
def test_regression(size):
    model, evidence, mean = conjugate.regression(size)
    result = smc(model, num_particles=2000)
    assert result.diagnostics["back end"] == "native"
    assert_evidence(result, evidence, most_error=0.01)
    assert_expectation(result, lambda sites: sites["slopes"].mean(1), mean.mean(), most_error=0.01)


def test_standard_errors_are_calibrated():
    results = [smc(conjugate.coin, 2.0, 5.0, num_particles=500) for _ in range(20)]
    estimates = [result.expectation("chance") for result in results]
    for errors in (
        [(result.log_evidence + 71.44509) / result.log_evidence_se for result in results],
        [float((mean - 52 / 107) / error) for mean, error in estimates],
    ):
        # Errors from 16 islands follow Student's t, whose variance is 15/13.
        assert 1e-4 < chi2.cdf(sum(error**2 for error in errors) * 13 / 15, 20) < 1 - 1e-4


def test_skewed_posterior_that_needs_langevin(unbridged):
    counts = torch.arange(30.0) % 7

    def model():
        with pyro.plate("rows", 30):
            pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(0.5, 0.1))), obs=counts)

    result = smc(model, num_particles=8000)
    evidence = float(dist.GammaPoisson(0.5, 0.1).log_prob(counts).sum())
    assert_evidence(result, evidence, most_error=0.1)
    assert_expectation(result, lambda sites: sites["rate"].mean(1), (counts.mean() + 0.5) / 1.1)


def test_moves_at_the_wrong_temperature_are_caught(monkeypatch, unbridged):
    monkeypatch.setattr(Path, "heated", lambda self, beta: self._replace(beta=beta.sqrt()))
    with pytest.raises(Biased):
        assert_evidence(smc(conjugate.coin, 2.0, 5.0), -71.44509)


def test_weights_of_two_modes():
    result = smc(conjugate.two_modes, 2)
    assert_evidence(result, 0.0)
    assert_expectation(result, lambda sites: sites["x"][:, 0] < 0, 0.3, most_error=0.03)


def test_a_mode_that_tempering_loses_is_recovered():
    result = smc(conjugate.two_modes, 15, num_particles=1000)
    assert_evidence(result, 0.0)
    assert_expectation(result, lambda sites: sites["x"][:, 0] < 0, 0.3, most_error=0.03)


def test_tempering_goes_on_from_modes_that_are_not_gaussian():
    def model():
        prior = dist.Normal(torch.zeros(12), 30.0).to_event(1)
        x = pyro.sample("x", prior)
        narrow = dist.StudentT(3.0, -15.0, 0.2).log_prob(x).sum() + math.log(0.3)
        wide = dist.Normal(5.0, 2.0).log_prob(x).sum() + math.log(0.7)
        pyro.factor("modes", torch.logaddexp(narrow, wide) - prior.log_prob(x))

    result = smc(model, num_particles=1000, proposal=Fitted(), target_ess=0.9)
    assert len(result.diagnostics["moves"]) > 0
    assert_evidence(result, 0.0, most_error=0.1)
    assert_expectation(result, lambda sites: sites["x"][:, 0] < -10, 0.3, most_error=0.05)


def test_too_few_particles_warn():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("wall", torch.where(x > 2.0, 0.0, -math.inf))

    with pytest.warns(SamplingWarning, match="islands disagree"):
        smc(model, num_particles=128)


def test_discrete_latents():
    y = torch.linspace(-1, 5, 20)

    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 3.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu + 4 * pyro.sample("z", dist.Bernoulli(0.5)), 1), obs=y)

    grid = torch.linspace(-20, 20, 4001, dtype=torch.float64)
    terms = dist.Normal(grid[:, None, None] + torch.tensor([0, 4]), 1.0).log_prob(y[:, None])
    log_joint = dist.Normal(0.0, 3.0).log_prob(grid) + (terms.logsumexp(2) - math.log(2)).sum(1)
    result = smc(model)
    assert_evidence(result, float(log_joint.logsumexp(0)) + math.log(0.01), most_error=0.1)
    assert_expectation(result, "mu", log_joint.softmax(0) @ grid)
    assert_evidence(smc(conjugate.thinned_count), conjugate.THINNED_COUNT_EVIDENCE)


def test_an_improper_prior_needs_a_proposal():
    def model():
        mu = pyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("y", dist.Normal(mu, 0.1), obs=torch.tensor(1.0))

    with pytest.raises(ModelError, match="'mu' is improper"):
        smc(model)
    for proposal in Fitted(), dist.Normal(0.0, 5.0):
        assert_evidence(smc(model, proposal=proposal), 0.0)


def test_torch_back_end_and_export():
    result = smc(normal_mean, Y, num_particles=200, backend="torch")
    assert_evidence(result, conjugate.NORMAL_MEAN_EVIDENCE)
    assert len(result) == 200
    assert result.diagnostics["inverse temperatures"][-1] == 1
    assert to_arviz(result)["posterior"].attrs["sampler"] == "smc"


@pytest.mark.parametrize("name, value", [("num_particles", 10), ("target_ess", 1.0)])
def test_bad_options(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        smc(normal_mean, Y, **{name: value})
