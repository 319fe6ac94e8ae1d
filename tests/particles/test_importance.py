"""``importance_sample`` and its result."""

import math

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from benchmarks import hard_targets
from pyro_samplers import InverseCDF, ModelError, SamplingWarning, importance_sample, to_arviz
from pyro_samplers.proposals import Blocks, Fitted, Flow, Mixture, Prior, Proposal, RandomWalk
from pyro_samplers.transitions.independent import StudentProposal
from tests.checks import Biased, assert_moments
from tests.particles import conjugate
from tests.particles.conjugate import assert_evidence, assert_expectation
from tests.running import Y, mean_and_rate, nested_uniforms, normal_mean, standard_normal

pytestmark = pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")


@pytest.fixture
def result():
    return importance_sample(normal_mean, Y, proposal=Prior())


@pytest.mark.parametrize("prior, evidence", [((2.0, 5.0), -71.44509), ((10.0, 10.0), -70.22101)])
def test_evidence_of_a_coin(prior, evidence):
    result = importance_sample(conjugate.coin, *prior)
    assert result.diagnostics["back end"] == "native"
    assert_evidence(result, evidence, most_error=0.005)


def test_a_proposal_that_is_not_normalised_is_caught(monkeypatch):
    right = StudentProposal.log_prob
    monkeypatch.setattr(StudentProposal, "log_prob", lambda *args: right(*args) + 0.05)
    with pytest.raises(Biased):
        assert_evidence(importance_sample(conjugate.coin, 2.0, 5.0), -71.44509)


PROPOSALS = {
    "prior": Prior,
    "some draws outside the support": lambda: dist.Normal(1.5, 2.0),
    "inverse CDF": lambda: {
        "mu": InverseCDF(density=lambda x: 1 / (1 + x**2)),
        "rate": InverseCDF(lambda u: -2 * torch.log1p(-u)),
    },
    "guide": lambda: AutoNormal(mean_and_rate, init_scale=1.5),
    "mixture with a gap": lambda: Mixture([dist.Uniform(1.0, 2.0), Fitted()], weights=[3, 1]),
    "blocks": lambda: Blocks({"mu": Prior()}),
}


@pytest.mark.parametrize("name", PROPOSALS)
def test_every_kind_of_proposal(name):
    result = importance_sample(mean_and_rate, Y, proposal=PROPOSALS[name]())
    assert result.diagnostics["back end"] == "native"
    assert_evidence(result, conjugate.MEAN_AND_RATE_EVIDENCE)
    assert_expectation(result, "mu", 1.5)
    assert_expectation(result, lambda sites: (sites["rate"] - 1.5) ** 2, 0.75)


def test_a_flow_covers_two_modes():
    pytest.importorskip("zuko")
    result = importance_sample(conjugate.two_modes, 2, proposal=Flow())
    assert_evidence(result, 0.0)
    assert_expectation(result, "x", 2.0)


def test_blocks_whose_supports_depend_on_each_other():
    proposal = Blocks({"b": Prior(), "a": dist.Beta(0.8, 0.8)})
    result = importance_sample(nested_uniforms, proposal=proposal)
    assert_evidence(result, 0.0)
    assert_expectation(result, "b", 0.25)


def test_a_likelihood_in_numpy_runs_through_torch():
    def model(*, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        squares = np.square(y - mu.detach().numpy()).sum()
        pyro.factor("y", torch.tensor(-squares / 2 - 1.5 * math.log(math.tau)))

    proposal = dist.Normal(1.4, 0.7)
    result = importance_sample(model, y=Y.numpy(), num_particles=300, proposal=proposal)
    assert result.diagnostics["back end"] == "torch"
    assert_evidence(result, conjugate.NORMAL_MEAN_EVIDENCE)


def test_discrete_latents():
    result = importance_sample(conjugate.thinned_count)
    assert_evidence(result, conjugate.THINNED_COUNT_EVIDENCE)
    assert_expectation(result, "n", 15.0, most_error=0.2)
    with pytest.raises(ValueError, match="cannot draw the discrete 'n'"):
        importance_sample(conjugate.thinned_count, proposal=Fitted())


def test_errors_and_ess_match_their_exact_values():
    """For N(0, 1) from N(0, 2), E w² = 4/√7 and E w²x² = 16/7^1.5."""
    result = importance_sample(standard_normal, num_particles=100_001, proposal=dist.Normal(0, 2.0))
    count = len(result)
    assert count == len(result.particles["x"]) == 100_001
    assert result.ess / count == pytest.approx(7**0.5 / 4, rel=0.02)
    assert result.log_evidence_se**2 * count == pytest.approx(4 / 7**0.5 - 1, rel=0.03)
    error = float(result.expectation("x").standard_error)
    assert error**2 * count == pytest.approx(16 / 7**1.5, rel=0.03)


def test_resampling(result):
    draws = {
        method: result.resample(1000, method)["mu"]
        for method in ("multinomial", "systematic", "stratified")
    }
    mean = result.expectation("mu").mean
    sd = result.expectation(lambda sites: (sites["mu"] - mean) ** 2).mean.sqrt()
    for method, mu in draws.items():
        assert_moments(mu[None], mean, sd, method)
    copies = (result.particles["mu"][:, None] == draws["systematic"]).sum(1)
    _, rows, twins = result.particles["mu"].unique(return_inverse=True, return_counts=True)
    assert ((copies - 1000 * result.weights).abs() < 1)[twins[rows] == 1].all()


def test_pareto_smoothing_is_arvizs():
    with pytest.warns(SamplingWarning, match="degenerate"):
        result = importance_sample(conjugate.regression(10)[0], proposal=Prior())
    smoothed = result.smoothed()
    assert smoothed.pareto_k == result.pareto_k > 0.7
    assert smoothed.log_evidence == pytest.approx(result.log_evidence)
    if az.__version__.startswith("0."):
        log_weights, k = az.psislw(result.log_weights.numpy())
        assert result.pareto_k == pytest.approx(float(k))
        np.testing.assert_allclose(smoothed.weights, np.exp(log_weights), atol=1e-12)


def test_equal_weights_have_no_tail():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("wall", torch.where(x > 1.5, 0.0, -math.inf))

    result = importance_sample(model, proposal=Prior())
    assert result.pareto_k < 0
    assert_evidence(result, math.log(0.0668072))
    assert result.resample(5000, "multinomial")["x"].min() > 1.5


def test_missed_mass_warns():
    with pytest.warns(SamplingWarning, match="little or no density"):
        importance_sample(standard_normal, proposal=dist.HalfNormal(1.5))
    with pytest.warns(SamplingWarning, match="a mode that the particles missed"):
        importance_sample(conjugate.two_modes, 2, proposal=Fitted())


def test_the_default_covers_every_mode():
    result = importance_sample(conjugate.two_modes, 15)
    assert_evidence(result, 0.0)
    assert_expectation(result, lambda sites: sites["x"][:, 0] < 0, 0.3, most_error=0.02)


def test_the_default_reaches_into_a_funnel():
    result = importance_sample(hard_targets.centred_schools)
    neck = hard_targets.schools_quantile(0.1)
    assert_expectation(result, lambda sites: sites["v"] < neck, 0.1, most_error=0.01)


def test_a_funnel_with_no_prior_to_draw_from_warns():
    def model():
        x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (10,)))
        spread = dist.Normal(0.0, (x[0] / 2).exp()).log_prob(x[1:]).sum()
        pyro.factor("funnel", spread - x[0] ** 2 / 18)

    with pytest.warns(SamplingWarning, match="degenerate"):
        importance_sample(model)


def test_export(result):
    state = torch.get_rng_state()
    exported = to_arviz(result)
    assert torch.equal(torch.get_rng_state(), state)
    count = round(result.ess)
    assert exported["log_likelihood"]["y"].shape == (1, count, 3)
    assert exported["posterior"].attrs["log_evidence"] == result.log_evidence
    assert_moments(exported["posterior"]["mu"].values, 1.5, 0.5)


def test_a_seed_repeats_a_run():
    def seeded():
        pyro.set_rng_seed(1)
        return importance_sample(normal_mean, Y, num_particles=2000).log_weights

    assert torch.equal(seeded(), seeded())


class Unscored(Proposal):
    independent = symmetric = True

    def sample(self, current):
        return {"mu": torch.rand(())}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"num_particles": 1}, "num_particles must be an integer"),
        ({"proposal": RandomWalk()}, "needs an independent proposal"),
        ({"proposal": Unscored()}, "log_prob that is normalised"),
        ({"backend": "gpu"}, "backend must be one of"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        importance_sample(normal_mean, Y, **options)


def test_bad_requests(result):
    with pytest.raises(ValueError, match="method must be one of 'systematic'"):
        result.resample(5, "residual")
    with pytest.raises(ValueError, match="'nu' is not a latent site"):
        result.expectation("nu")
    with pytest.raises(ValueError, match="one row for each"):
        result.expectation(lambda sites: sites["mu"].sum())
    with pytest.raises(ModelError, match="zero weight"):
        importance_sample(conjugate.coin, 2.0, 5.0, proposal=dist.Uniform(2.0, 3.0))
