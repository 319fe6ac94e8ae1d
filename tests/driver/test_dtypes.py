"""Draws have their site's dtype, unless rounding to it would distort the posterior."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import (
    MCMC,
    Gibbs,
    Langevin,
    ancestral_sample,
    importance_sample,
    smc,
    to_arviz,
)
from pyro_samplers.target import Layout
from pyro_samplers.target.dtypes import DrawDtypes
from tests.checks import assert_posterior
from tests.driver.splitting import assert_same_run, seeded
from tests.running import draws_of, each_driver, run

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=2000)
CORRELATIONS = np.zeros((2000, 2, 2))
CORRELATIONS[:, 0, 0], CORRELATIONS[:, 1, 0] = 1, 1e-3 * NOISE
CORRELATIONS[:, 1, 1] = np.sqrt(1 - (1e-3 * NOISE) ** 2)


def rounded(values, discrete=()):
    dtypes = DrawDtypes(Layout({"x": values.shape[1:]}, {"x": torch.float32}), discrete)
    dtypes.note(flat := values.reshape(len(values), -1))
    return dtypes.split(flat)["x"]


DISTORTED = {
    "times": 1.7e9 + 3 * NOISE,
    "three times": 1.7e9 + 3 * NOISE[:3],
    "rejections": np.repeat(1.7e9 + 3 * NOISE[:40], 50),
    "narrow modes": np.sign(NOISE[::-1]) + 1e-7 * NOISE,
    "one element": np.stack([NOISE, 1e6 + 0.1 * NOISE, NOISE], 1),
    "piled at one": 1 - np.exp(-10 * RANDOM.exponential(size=2000)) / 2,
    "one overflow": np.r_[np.exp(NOISE), 1e39],
    "one underflow": -np.r_[np.exp(NOISE), 1e-46],
    "all tiny": 1e-50 * NOISE,
}
ORDINARY = {
    "normal": NOISE,
    "years": 2000 + NOISE,
    "rejections": np.repeat(100 + NOISE[:5], 400),
    "stuck": np.full(100, 0.1),
    "heavy tails": np.exp(20 * NOISE),
    "small": 1e-20 * NOISE,
    "rounded already": (1.7e9 + 300 * NOISE).astype(np.float32).astype(float),
    "correlations": CORRELATIONS,
    "many": RANDOM.normal(30, 1, size=(100, 2000)),
}


@pytest.mark.parametrize("name", DISTORTED)
def test_distorted_values_stay_exact(name):
    assert rounded(DISTORTED[name]).tolist() == DISTORTED[name].tolist()


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_values_are_rounded(name):
    torch.testing.assert_close(
        rounded(ORDINARY[name]), torch.tensor(ORDINARY[name]).float(), rtol=0, atol=0
    )


def test_a_sparse_simplex_is_rounded_unless_its_small_shares_crowd():
    assert rounded(RANDOM.dirichlet([0.1, 0.05, 2e-2], 2000).clip(1e-30)).dtype == torch.float32
    assert rounded(np.stack([0.9 + 1e-8 * NOISE, 0.1 - 1e-8 * NOISE], 1)).dtype == torch.float64


def test_whole_numbers_edges_and_infinities():
    counts = np.round(1e5 * NOISE)
    assert rounded(1e7 + counts, ["x"]).dtype == torch.float32
    assert rounded(1e8 + counts, ["x"]).tolist() == (1e8 + counts).tolist()
    shares = rounded(np.r_[RANDOM.random(1000), 1 - 1e-9])
    assert shares.dtype == torch.float32 and shares.max() < 1
    assert rounded(np.r_[NOISE, math.inf]).isfinite().all()


TIMES = torch.tensor(1.7e9 + 50 + 30 * NOISE[:100])
EPOCH = {"t": (TIMES.mean().item(), 3.0)}


def epoch(times):
    t = pyro.sample("t", dist.Normal(1.7e9, 1e4))
    pyro.sample("other", dist.Normal(0.0, 1.0))
    pyro.deterministic("since", t - 1.7e9)
    with pyro.plate("rows", len(times)):
        pyro.sample("y", dist.Normal(t, 30.0), obs=times)


@each_driver
def test_times_keep_their_spread_in_draws_and_hooks(driver):
    seen = []

    def hook(kernel, params, stage, step):
        seen.extend([params] * (stage == "Sample"))

    mcmc = run(Langevin(epoch), TIMES, draws=1000, driver=driver, hook_fn=hook)
    assert_posterior(mcmc, EPOCH)
    assert [params["t"].item() for params in seen] == mcmc.get_samples()["t"].tolist()
    assert seen[-1]["other"].dtype == torch.float32


def test_times_are_the_same_however_the_run_is_split(tmp_path):
    path, seen = tmp_path / "run.pt", []
    seeded(Langevin(epoch), TIMES, draws=1, num_chains=1, checkpoint=path)  # too few to tell
    with ThreadPoolExecutor(1) as pool:
        options = {"num_chains": 1, "checkpoint": path, "executor": pool}
        mcmc = seeded(Langevin(epoch), TIMES, draws=50, **options)
    mcmc.executor, mcmc.sampler.hook = None, lambda *call: seen.append(call[1]["t"].item())
    mcmc.extend(50)
    assert_same_run(mcmc, seeded(Langevin(epoch), TIMES, draws=100, num_chains=1))
    assert_same_run(mcmc, MCMC.load(path))
    assert seen == mcmc.get_samples()["t"][50:].tolist()
    assert mcmc.get_samples()["other"].dtype == torch.float32


@each_driver
def test_a_vague_inverse_gamma_has_finite_draws(driver):
    kernel = Langevin(lambda: pyro.sample("v", dist.InverseGamma(0.01, 0.01)))
    draws = draws_of(run(kernel, driver=driver), "v")
    assert draws.isfinite().all() and draws.min() > 0 and draws.max() > 1e200


@each_driver
def test_large_counts_stay_whole(driver):
    def model():
        pyro.sample("n", dist.Poisson(1e8))

    kernel = Gibbs(
        model, init_strategy=pyro.infer.autoguide.init_to_value(values={"n": torch.tensor(1e8)})
    )
    odd = draws_of(run(kernel, draws=1000, driver=driver), "n") % 2
    assert abs(odd.mean() - 0.5) < 5 * 0.5 / math.sqrt(250)  # at a quarter of the draws' worth


@pytest.mark.parametrize("sampler", [importance_sample, smc])
def test_particles_and_their_predictions(sampler):
    result = sampler(epoch, TIMES, num_particles=2000)
    spread = result.expectation(lambda sites: (sites["t"] - EPOCH["t"][0]) ** 2)
    assert abs(spread.mean - 9) < 5 * spread.standard_error < 9
    assert result.particles["other"].dtype == torch.float32
    given = result.resample(50)
    assert torch.equal(ancestral_sample(epoch, TIMES, given=given)["since"], given["t"] - 1.7e9)


@each_driver
def test_the_export_is_computed_from_unrounded_draws(driver):
    def model(times):
        epoch(times)
        shift = pyro.sample("shift", dist.Normal(1e6, 0.01).expand([2]).to_event(1))
        pyro.deterministic("gap", torch.tensor([[1.0, -1.0]]) @ shift)
        pyro.deterministic("is_later", shift[0] > shift[1])

    mcmc = run(Langevin(model), TIMES, draws=50, driver=driver)
    draws, data = mcmc.get_samples(group_by_chain=True), to_arviz(mcmc)
    gap = draws["shift"][..., :1] - draws["shift"][..., 1:]
    expected = dist.Normal(draws["t"][..., None], 30.0).log_prob(TIMES)
    np.testing.assert_allclose(data["log_likelihood"]["y"], expected, atol=1e-6)
    np.testing.assert_allclose(data["posterior"]["since"], draws["t"] - 1.7e9, atol=1e-6)
    np.testing.assert_allclose(data["posterior"]["gap"], gap, atol=1e-9)
    np.testing.assert_array_equal(data["posterior"]["is_later"], gap[..., 0] > 0)
    assert data["posterior"]["other"].dtype == np.float32


def test_a_probability_within_rounding_of_one():
    kernel = Langevin(lambda: pyro.sample("p", dist.Beta(1e9, 2.0)))
    assert_posterior(run(kernel, draws=1000), {"p": (1 - 2e-9, math.sqrt(2) * 1e-9)})


def test_a_potentials_transform_does_not_overflow():
    kernel = Langevin(
        potential_fn=lambda params: (params["x"] - 100) ** 2 / 2,
        transforms={"x": dist.transforms.ExpTransform().inv},
    )
    draws = draws_of(run(kernel, draws=10, initial_params={"x": torch.tensor(100.0)}), "x")
    assert (draws.log() - 100).abs().max() < 6
