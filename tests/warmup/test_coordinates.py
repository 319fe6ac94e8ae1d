"""Learned coordinates, on posteriors with exact answers that no constant mass matrix suits."""

import math
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy
import torch

from pyro_samplers import MCMC, NUTS, Langevin, SamplingWarning
from pyro_samplers.geometry import LocationScale
from tests.checks import Biased, assert_mean, assert_moments, assert_probability
from tests.running import draws_of, each_exact_kernel, run

pytestmark = pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")
each_form = pytest.mark.parametrize("is_centred", [True, False], ids=["centred", "non-centred"])


@pytest.fixture(autouse=True)
def float64():
    torch.set_default_dtype(torch.float64)


def flat(name, size):
    """A site that shows nothing of its prior, so that no walk is made for it."""
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand([size]).to_event(1).mask(False))


def evaluations_per_draw(mcmc):
    return mcmc.diagnostics()["sample stats"]["chain 0"]["n_steps"].mean()


def moments_on_grid(log_likelihood, grid):
    """Of a log scale with a standard normal prior."""
    weights = scipy.special.softmax([log_likelihood(math.exp(v)) - v**2 / 2 for v in grid])
    mean = weights @ grid
    return mean, math.sqrt(weights @ (grid - mean) ** 2)


def funnel(size=9):
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    pyro.factor("prior", dist.Normal(0.0, (v / 2).exp()).log_prob(flat("x", size)).sum())


def check_funnel(v):
    assert_moments(v, 0.0, 3.0)
    assert_probability(v < -6, scipy.stats.norm.cdf(-2))


@each_exact_kernel
def test_a_funnel_inside_a_factor(kernel_class):
    mcmc = run(kernel_class(funnel), warmup=1000)
    check_funnel(draws_of(mcmc, "v"))
    assert evaluations_per_draw(mcmc) < 40


@each_exact_kernel
@pytest.mark.parametrize("size", [2, 9])
def test_a_funnel_whose_sites_are_all_scalars(kernel_class, size):
    def model():
        v = pyro.sample("v", dist.Normal(0.0, 3.0))
        for index in range(size):
            pyro.sample(f"x{index}", dist.Normal(0.0, (v / 2).exp()))

    check_funnel(draws_of(run(kernel_class(model), warmup=1000), "v"))


def test_a_funnel_in_a_potential_under_pyros_driver():
    def potential(params):
        v, x = params["z"][4], params["z"][[0, 1, 2, 3, 5, 6]]
        return v**2 / 18 + 3 * v + x.square().sum() / v.exp() / 2

    options = {"driver": pyro.infer.MCMC, "initial_params": {"z": torch.ones(7)}}
    check_funnel(
        draws_of(run(Langevin(potential_fn=potential), warmup=1000, **options), "z")[..., 4]
    )


def test_a_funnel_on_the_torch_back_end():
    mcmc = run(Langevin(lambda: funnel(2), backend="torch", thinning=1), draws=300, warmup=60)
    assert_moments(draws_of(mcmc, "v"), 0.0, 3.0)


def test_a_transform_with_a_wrong_determinant_is_caught(monkeypatch):
    class Faulty(LocationScale):
        def forward(self, z):
            image = super().forward(z)
            return image._replace(log_det=0.97 * image.log_det)

        def inverse(self, x):
            image = super().inverse(x)
            return image._replace(log_det=0.97 * image.log_det)

    padded = LocationScale.padded
    monkeypatch.setattr(LocationScale, "padded", lambda self: Faulty(*padded(self)))
    with pytest.raises(Biased), warnings.catch_warnings():
        warnings.simplefilter("ignore", SamplingWarning)
        check_funnel(draws_of(run(Langevin(funnel), warmup=1000), "v"))


def test_an_ordered_vector_under_a_latent_scale():
    def model():
        scale = pyro.sample("v", dist.Normal(0.0, 2.0)).exp()
        base = dist.Normal(0.0, scale).expand([5]).to_event(1)
        pyro.sample("x", dist.TransformedDistribution(base, dist.transforms.OrderedTransform()))

    v = draws_of(run(Langevin(model), warmup=1000), "v")
    assert_probability(v > 4.11, 0.02)


@pytest.mark.parametrize("kernel_class", [Langevin, NUTS])
def test_ordered_scales_of_which_only_the_least_may_vanish(kernel_class):
    def model():
        ordered = dist.ImproperUniform(dist.constraints.positive_ordered_vector, (), (3,))
        with pyro.plate("series", 2):
            scales = pyro.sample("scales", ordered)
            prior = dist.Normal(torch.arange(3.0), 0.05)
            pyro.factor("prior", prior.log_prob(scales).sum(-1))
        pyro.factor("drift", dist.Normal(0.0, scales[0, 0]).log_prob(flat("x", 10)).sum())

    mcmc = run(kernel_class(model), draws=2000, warmup=1000)
    least = draws_of(mcmc, "scales")[..., 0, 0]
    assert_probability(least < scipy.stats.halfnorm.ppf(0.02, scale=0.05), 0.02)
    assert evaluations_per_draw(mcmc) < 60


@each_form
@pytest.mark.parametrize("noise", [0.02, 1.5], ids=["strong data", "weak data"])
def test_group_effects_in_either_form(is_centred, noise):
    size = 300
    y = math.hypot(1, noise) * np.random.default_rng(0).normal(size=size)

    def model():
        scale = pyro.sample("v", dist.Normal(0.0, 1.0)).exp()
        x = flat("x", size)
        pyro.factor("prior", dist.Normal(0.0, scale if is_centred else 1.0).log_prob(x).sum())
        effects = x if is_centred else scale * x
        pyro.sample("y", dist.Normal(effects, noise).to_event(1), obs=torch.tensor(y))

    def log_likelihood(scale):
        return scipy.stats.norm.logpdf(y, scale=math.hypot(scale, noise)).sum()

    mcmc = run(Langevin(model), draws=2000, warmup=1000)
    assert_moments(draws_of(mcmc, "v"), *moments_on_grid(log_likelihood, np.linspace(-4, 1, 2000)))
    assert evaluations_per_draw(mcmc) < 50


@each_form
@pytest.mark.parametrize("kernel_class", [Langevin, NUTS])
def test_a_random_walk_in_either_form(kernel_class, is_centred):
    size, random = 400, np.random.default_rng(1)
    y = 0.1 * random.normal(size=size).cumsum() + random.normal(size=size)

    def model():
        scale = pyro.sample("v", dist.Normal(0.0, 1.0)).exp()
        x = flat("x", size)
        steps = x.diff(prepend=torch.zeros(1)) if is_centred else x
        pyro.factor("prior", dist.Normal(0.0, scale if is_centred else 1.0).log_prob(steps).sum())
        level = x if is_centred else scale * x.cumsum(0)
        pyro.sample("y", dist.Normal(level, 1.0).to_event(1), obs=torch.tensor(y))

    variances, axes = np.linalg.eigh(np.minimum.outer(*[np.arange(1.0, size + 1)] * 2))

    def log_likelihood(scale):
        return scipy.stats.norm.logpdf(y @ axes, scale=np.sqrt(1 + scale**2 * variances)).sum()

    mcmc = run(kernel_class(model), draws=1500, warmup=1000)
    assert_moments(draws_of(mcmc, "v"), *moments_on_grid(log_likelihood, np.linspace(-5, 0, 500)))
    assert evaluations_per_draw(mcmc) < 150


def check_weak_scale(model, y, design, fixed, most_evaluations):
    """For lone chains, where y has the covariance ``fixed`` + scale² design designᵀ."""
    grid = np.linspace(-14, 2, 500)
    values, axes = scipy.linalg.eigh(design @ design.T, fixed)
    spreads = np.sqrt(1 + np.exp(2 * grid[:, None]) * values.clip(0))
    logs = scipy.stats.norm.logpdf(y @ axes, scale=spreads).sum(1) + grid - np.exp(2 * grid) / 2
    weights = scipy.special.softmax(logs)
    neck = np.searchsorted(weights.cumsum(), 0.03)
    draws = []
    for seed in range(4):
        pyro.set_rng_seed(seed)
        mcmc = run(Langevin(model), draws=2000, warmup=1000)
        assert evaluations_per_draw(mcmc) < most_evaluations
        draws.append(draws_of(mcmc, "scale").log())
    draws = torch.cat(draws)
    assert_moments(draws, weights @ grid, math.sqrt(weights @ grid**2 - (weights @ grid) ** 2))
    assert_probability(draws < grid[neck : neck + 2].mean(), weights[: neck + 1].sum())


def test_centred_seasons_that_may_not_drift():
    """Eleven directions stay free while the scale goes to zero."""
    size, random = 144, np.random.default_rng(3)
    y = np.tile(random.normal(size=12) - 0.2, 12) + 0.5 * random.normal(size=size)
    y -= y.mean()
    sums = np.tril(np.ones((size, size))) - np.tril(np.ones((size, size)), -12)
    sums[:11] = np.eye(size)[:11]

    def model():
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        seasons = flat("seasons", size)
        pyro.factor("start", dist.Normal(0.0, 2.0).log_prob(seasons[:11]).sum())
        pyro.factor(
            "drift", dist.Normal(0.0, scale).log_prob(seasons.unfold(0, 12, 1).sum(1)).sum()
        )
        pyro.sample("y", dist.Normal(seasons, 0.5).to_event(1), obs=torch.tensor(y))

    start, drift = np.split(np.linalg.inv(sums), [11], 1)
    check_weak_scale(model, y, drift, 4 * start @ start.T + 0.25 * np.eye(size), 60)


def test_centred_effects_that_the_data_fix_only_beside_an_intercept():
    groups, random = np.arange(600) % 4, np.random.default_rng(4)
    y = 2 + 0.06 * random.normal(size=4)[groups] + random.normal(size=600)

    def model():
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        intercept, effects = pyro.sample("intercept", dist.Normal(0.0, 5.0)), flat("effects", 4)
        pyro.factor("prior", dist.Normal(0.0, scale).log_prob(effects).sum())
        pyro.sample(
            "y", dist.Normal(intercept + effects[groups], 1.0).to_event(1), obs=torch.tensor(y)
        )

    check_weak_scale(model, y, np.eye(4)[groups], 25 + np.eye(600), 60)


@each_form
def test_a_horseshoe_in_either_form(is_centred):
    y = torch.tensor([0.1, -0.5, 1.0, 2.5, -3.5, 8.0, 30.0] + [0.3] * 13)

    def model():
        with pyro.plate("coefficients", len(y)):
            scale = pyro.sample("scale", dist.HalfCauchy(1.0))
            x = pyro.sample("x", dist.Normal(0.0, scale if is_centred else 1.0))
            pyro.sample("y", dist.Normal(x if is_centred else scale * x, 1.0), obs=y)

    grid = torch.linspace(-15, 15, 3000)[:, None]
    weights = (
        dist.Normal(0.0, (1 + grid.exp() ** 2).sqrt()).log_prob(y) - grid.cosh().log()
    ).softmax(0)
    mcmc = run(Langevin(model), warmup=1000)
    logs = draws_of(mcmc, "scale").log()
    assert_mean(logs, (weights * grid).sum(0))
    assert_mean(logs**2, (weights * grid**2).sum(0))
    assert evaluations_per_draw(mcmc) < 50


def test_a_far_tail_of_a_scale_stays_open():
    """Warm-up seldom sees the hundredth of the mass in which the scale is near zero."""
    size = 300
    y = np.random.default_rng(2).normal(size=size)
    y *= 1.12 / math.sqrt(np.mean(y**2))

    def model():
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([size]).to_event(1))
        pyro.sample("y", dist.Normal(scale * z, 1.0).to_event(1), obs=torch.tensor(y))

    grid = np.linspace(0.0005, 1.5, 1500)
    logs = scipy.stats.norm.logpdf(y[:, None], scale=np.hypot(1, grid)).sum(0) - grid**2 / 2
    scale = draws_of(run(Langevin(model), draws=20_000, warmup=1000), "scale")
    assert_probability(scale < 0.1, scipy.special.softmax(logs)[grid < 0.1].sum())


def test_a_checkpoint_holds_the_learned_coordinates(tmp_path):
    def sampled(count, **options):
        pyro.set_rng_seed(0)
        return run(Langevin(funnel), draws=count, warmup=500, **options)

    sampled(50, checkpoint=tmp_path / "run.pt")
    resumed = sampled(100, checkpoint=tmp_path / "run.pt")
    assert torch.equal(draws_of(resumed, "x"), draws_of(sampled(100), "x"))
    assert torch.equal(draws_of(MCMC.load(tmp_path / "run.pt"), "x"), draws_of(resumed, "x"))
