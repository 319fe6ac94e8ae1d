"""``smc`` against exact evidence."""

import math
from contextlib import nullcontext

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import chi2

from pyro_samplers import ModelError, SamplingWarning, smc, to_arviz
from pyro_samplers.compiler import Stream, run_compiled, scan
from pyro_samplers.geometry import unit_metric
from pyro_samplers.particles import Particles, moves, sequential, tails
from pyro_samplers.particles.bridge import bridge
from pyro_samplers.particles.mixtures import covering_proposals
from pyro_samplers.particles.sequential import _Population
from pyro_samplers.particles.shape import Memory
from pyro_samplers.particles.weights import ancestors_by_island, log_mean
from pyro_samplers.proposals import Fitted
from pyro_samplers.transitions import Block, State, scalar, step_batch
from pyro_samplers.transitions.independent import MixedProposal
from pyro_samplers.transitions.modes import Mode
from pyro_samplers.transitions.path import at_beta
from pyro_samplers.transitions.state import ZERO, parts_of
from pyro_samplers.warmup.modes import search
from tests.checks import MAX_STANDARD_ERRORS, Biased, assert_moments
from tests.particles import conjugate
from tests.particles.conjugate import assert_evidence, assert_expectation, two_modes
from tests.running import Y, normal_mean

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
    monkeypatch.setattr(moves, "at_beta", lambda parts, beta: at_beta(parts, beta.sqrt()))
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


def cauchy_modes(size):
    two_modes(size, dist.Cauchy, centre=10.0, prior_scale=5.0)


@pytest.mark.parametrize("seed", range(4))
def test_two_multivariate_cauchys_get_half_each(seed):
    def model():
        prior = dist.Cauchy(torch.zeros(20), 5.0).to_event(1)
        x = pyro.sample("x", prior)
        a, b = (-10.5 * (x - centre).square().sum().log1p() for centre in (-10, 10))
        log_constant = math.lgamma(10.5) - 10.5 * math.log(math.pi) - math.log(2)
        pyro.factor("modes", torch.logaddexp(a, b) + log_constant - prior.log_prob(x))

    pyro.set_rng_seed(seed)
    result = smc(model, num_particles=1000)
    assert_evidence(result, 0.0, most_error=0.15)
    assert_expectation(result, lambda sites: sites["x"].mean(1) < 0, 0.5, most_error=0.05)


def test_heavy_tails_take_few_moves(monkeypatch):
    """Steps of one length need hundreds at the first stage alone."""
    monkeypatch.setattr(moves, "MOST_MOVES", 64)
    monkeypatch.setattr(sequential, "MOST_MOVES", 64)  # so that it warns
    result = smc(cauchy_modes, 12, num_particles=1000)
    assert_evidence(result, 0.0, most_error=0.15)
    assert_expectation(result, lambda sites: sites["x"].median(1).values < 0, 0.3)


@pytest.mark.parametrize("kind", [tails.Redraw, tails.Rescale])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_far_moves_keep_their_target(kind, is_faulty, monkeypatch):
    def density(x):
        return State(x, -x.square().sum() / 2, x[:0], x, x.sum() * 0)

    if is_faulty:
        monkeypatch.setattr(kind, "log_density", lambda self, proposed, current: ZERO)
    others, draws = 1 + torch.randn(100, 3).double(), torch.randn(4000, 3).double()
    parts = tails.far_moves(density, others, Block(((0, 1), (2, 3))))
    move = next(part for part in parts if any(parts_of(part, kind)))
    moved = step_batch(move, torch.vmap(density)(draws), 5)[0].position
    assert torch.equal(moved[:, 1], draws[:, 1]) and (moved != draws).any(1).double().mean() > 0.5
    with pytest.raises(Biased) if is_faulty else nullcontext():
        assert_moments(moved[None], 0.0, 1.0)


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_start_from_modes_covers_heavy_tails(is_shared):
    """It is normalised, and draws from its own density, if a Cauchy's weights have mean 1."""
    noise = torch.randn(200, 4).double()
    modes = [Mode(np.full(4, x), unit_metric(np.ones(4)), 0.0, x + noise.numpy()) for x in (0, 9.0)]
    source = MixedProposal(
        covering_proposals(modes, modes, noise[0]), noise.new_tensor([0.6, 0.1, 0.1, 0.2])
    )
    state = State(noise[0], ZERO, ZERO, ZERO, ZERO)
    target = dist.Cauchy(torch.zeros(4).double(), 1.0).to_event(1)
    if is_shared:
        target = dist.MultivariateStudentT(1.0, torch.zeros(4).double(), torch.eye(4).double())

    def draw(_):
        x = source.sample(state)
        return None, (x, source.log_prob(state._replace(position=x), state))

    x, log_q = run_compiled(scan, scalar(20_000), 20_000, draw, None, stream=Stream(0))[1]
    result = Particles({"x": x}, target.log_prob(x) - log_q, {}, None)
    assert_evidence(result, 0.0, most_error=0.02)


def test_rare_hops_between_modes_do_not_prolong_the_moves():
    random = np.random.default_rng(0)
    sides, turns = random.choice([-10, 10], (600, 1)), random.exponential(200, (600, 1))
    hopping = Memory(sides + random.normal(size=(600, 20)))
    origin = random.normal(size=(600, 1))
    drifting, faded = Memory(origin), []
    for made in 6, 9, 13, 19, 28:
        hopped = np.where(turns < made, -sides, sides) + random.normal(size=(600, 20))
        drifted = origin + 0.1 * made**0.5 * random.normal(size=(600, 1))
        faded.append((hopping.has_faded(hopped, made), drifting.has_faded(drifted, made)))
    assert faded[-1][0] and not any(too_soon for _, too_soon in faded)


def test_each_island_is_resampled_by_its_own_weights():
    islands = torch.arange(130) * 16 // 130
    log_weights = torch.randn(130).double().masked_fill(torch.arange(130) % 3 == 0, -math.inf)
    log_weights = (log_weights + 1000 * islands).masked_fill(islands == 5, -math.inf)
    rows, levels = ancestors_by_island(log_weights, islands)
    assert levels[5] == -math.inf and (log_weights[rows] > -math.inf).all()
    for island in set(range(15)) - {5}:
        own = islands == island
        due = own.sum() * log_weights.masked_fill(~own, -math.inf).softmax(0)
        assert ((rows[own].bincount(minlength=130) - due).abs() < 1).all()
        assert levels[island] == pytest.approx(log_mean(log_weights[own]))


def test_more_fresh_draws_sharpen_the_bridge():
    posterior, fitted = dist.Normal(0.0, 1.0), dist.Normal(0.7, 1.3)
    result, errors = Particles({}, torch.full((1000,), 0.3).double(), {}, None), []
    for count in 1000, 8000:
        draws = posterior.sample((1000,)), fitted.sample((count,))
        ratios = [(posterior.log_prob(x) - fitted.log_prob(x)).double() for x in draws]
        found, error = bridge(result, *ratios, torch.full_like(ratios[1], 1 / count))
        assert abs(found) < MAX_STANDARD_ERRORS * error
        errors.append(error)
    assert errors[1] < 0.6 * errors[0]


def test_the_search_fits_a_heavy_tailed_peak_once(monkeypatch):
    def model():
        pyro.sample("x", dist.Cauchy(torch.zeros(12), 1.0).to_event(1))

    fits, fitted_from = [], search.fitted_from
    monkeypatch.setattr(search, "fitted_from", lambda *a: fits.append(a) or fitted_from(*a))
    smc(model, num_particles=500)
    assert len(fits) <= 2  # from the particles, and from the peak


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
