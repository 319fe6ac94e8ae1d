"""to_arviz, on Pyro's NUTS and on a kernel that only replays given draws."""

import math
import subprocess
import sys

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro import poutine
from pyro.infer import MCMC, NUTS
from pyro.infer.mcmc.api import StreamingMCMC
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from pyro.infer.reparam import LocScaleReparam

from pyro_samplers import scan
from pyro_samplers.compiler.trace.recorder import active_recorder
from pyro_samplers.export import to_arviz
from pyro_samplers.particles import mapping

pytestmark = pytest.mark.filterwarnings("ignore:num_chains")

Y = torch.tensor([1.0, 2.0, 3.0])
KEEP = torch.tensor([True, False, True])


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    pyro.set_rng_seed(0)
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 1)  # chains run in turn


class NoiseKernel(MCMCKernel):
    """Returns noise shaped like its examples. Chain ``i`` reports a divergence at draw ``i``."""

    initial_params = None

    def __init__(self, model, examples):
        self.model, self.initial_params, self.transforms = model, examples, {}
        self.chain = -1

    def setup(self, warmup_steps, *args, **kwargs):
        self.chain += 1
        self.count = 0

    def sample(self, params):
        self.count += 1
        return {name: torch.randn_like(value) for name, value in params.items()}

    def diagnostics(self):
        stats = {"lp": np.arange(self.count) + 100.0 * self.chain}
        return {"divergences": [self.chain], "sample stats": stats}


def noise_run(model, examples=None, draws=6, chains=2):
    kernel = NoiseKernel(model, examples or {"mu": torch.zeros(())})
    mcmc = MCMC(kernel, draws, warmup_steps=0, num_chains=chains, disable_progbar=True)
    mcmc.run()
    return mcmc


def group_names(data):
    return {name.strip("/") for name in (data.groups() if callable(data.groups) else data.groups)}


def sample_mu():
    return pyro.sample("mu", dist.Normal(0.0, 1.0))


def unplated():
    pyro.sample("y", dist.Normal(sample_mu(), 1.0), obs=Y)


def normal_log_likelihood(mcmc):
    mu = mcmc.get_samples(group_by_chain=True)["mu"]
    return dist.Normal(mu[..., None], 1.0).log_prob(Y)


@poutine.reparam(config={"theta": LocScaleReparam(0.0)})
def schools(y, *, noise):
    mu = sample_mu()
    with pyro.plate("school", 3):
        theta = pyro.sample("theta", dist.Normal(mu, 1.0))
        pyro.deterministic("twice", 2 * theta)
        pyro.sample("y", dist.Normal(theta, noise), obs=y)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")  # so few draws
def test_nuts_run_is_complete_and_usable(tmp_path):
    mcmc = MCMC(NUTS(schools, max_tree_depth=2), 25, 5, num_chains=2, disable_progbar=True)
    mcmc.run(Y, noise=2.0)
    data = to_arviz(mcmc, coords={"school": ["a", "b", "c"]})
    posterior = data["posterior"]
    assert set(posterior.data_vars) == {"mu", "theta_decentered", "theta", "twice"}
    assert set(data["log_likelihood"].data_vars) == set(data["observed_data"].data_vars) == {"y"}
    for variable in (posterior["theta"], posterior["twice"], data["log_likelihood"]["y"]):
        assert variable.dims == ("chain", "draw", "school")
    assert_allclose(posterior["theta"], posterior["mu"] + posterior["theta_decentered"], atol=1e-6)
    assert data["observed_data"]["y"].sel(school="b") == 2
    assert data["sample_stats"]["diverging"].shape == (2, 25)
    assert len(az.summary(data)) == 10
    az.loo(data)
    data.to_netcdf(str(tmp_path / "run.nc"))


def test_unplated_data_as_long_as_the_chain():
    mcmc = noise_run(unplated, draws=3)
    assert_allclose(to_arviz(mcmc)["log_likelihood"]["y"], normal_log_likelihood(mcmc), rtol=1e-6)


def test_mask_scale_and_event_dimensions():
    def model():
        mu = sample_mu()
        with poutine.mask(mask=KEEP), poutine.scale(scale=2.0):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=Y.where(KEEP, math.nan))
        with pyro.plate("row", 2):
            pyro.sample("z", dist.Normal(mu, Y / Y).mask(KEEP).to_event(1), obs=Y.expand(2, 3))
        pyro.sample("residual", dist.Normal(0.0, 1.0), obs=Y - mu)

    mcmc = noise_run(model)
    data = to_arviz(mcmc, dims={"z": ["row", "column"]})
    kept = normal_log_likelihood(mcmc) * KEEP
    assert_allclose(data["log_likelihood"]["y"], 2 * kept[..., KEEP], rtol=1e-6)
    assert_allclose(data["log_likelihood"]["z"].sel(row=1), kept.sum(-1), rtol=1e-6)
    assert data["observed_data"]["z"].dims == ("row", "column")
    assert "residual" in data["log_likelihood"] and "residual" not in data["observed_data"]


@pytest.mark.parametrize(
    "same, is_batched",
    [
        (lambda mu: mu.sum(), True),
        (lambda mu: mu.abs() if mu > 0 else -mu.abs(), False),
        (lambda mu: torch.tensor(mu.numpy()), False),
        (
            lambda mu: mu + (torch._C._functorch.is_batchedtensor(mu) or bool(active_recorder())),
            False,
        ),
    ],
    ids=["reduction", "branch", "numpy", "wrong in a block"],
)
@pytest.mark.parametrize("threshold", [0, math.inf], ids=["native", "vmap"])
def test_batching_is_used_only_where_it_is_right(same, is_batched, threshold, monkeypatch):
    runs = []

    def model():
        runs.append(None)
        pyro.sample("y", dist.Normal(same(sample_mu()), 1.0), obs=Y)

    monkeypatch.setattr(mapping, "_ELEMENTS_WORTH_COMPILING", threshold)
    monkeypatch.setattr(mapping, "_ELEMENTS_PER_NATIVE_BLOCK", 64)
    monkeypatch.setattr(mapping, "_ELEMENTS_PER_VMAP_BLOCK", 64)
    mcmc = noise_run(model, draws=20)
    assert_allclose(to_arviz(mcmc)["log_likelihood"]["y"], normal_log_likelihood(mcmc), rtol=1e-6)
    assert (len(runs) < 40) == is_batched


@pytest.mark.parametrize("origin", [0.0, 1e6], ids=["float32", "draws that it would round"])
def test_a_model_that_writes_in_place_is_compiled(origin):
    runs = []

    def model():
        runs.append(None)
        means = torch.zeros(3)
        means[:] = sample_mu() - origin
        pyro.sample("y", dist.Normal(means, 1.0), obs=Y)

    mcmc = noise_run(model, draws=200)
    expected = normal_log_likelihood(mcmc)
    if origin:
        mcmc._samples["mu"] = mcmc._samples["mu"].double() + origin
    runs.clear()
    data = to_arviz(mcmc, posterior_predictive=not origin)
    assert_allclose(data["log_likelihood"]["y"], expected, rtol=1e-6)
    assert len(runs) < 40


def test_statistics_stay_with_their_chain():
    stats = to_arviz(noise_run(unplated, draws=12, chains=12))["sample_stats"]
    assert_array_equal(stats["diverging"], np.eye(12, dtype=bool))
    assert_array_equal(stats["lp"][:, 1], 100 * np.arange(12) + 1)


def test_interrupted_run():
    mcmc = noise_run(unplated)
    mcmc._samples = {"mu": mcmc._samples["mu"][:, :1]}
    data = to_arviz(mcmc)
    assert data["sample_stats"]["lp"].shape == (2, 1)
    assert data["log_likelihood"]["y"].shape == (2, 1, 3)


def test_missing_latent_leaves_out_the_likelihood_and_the_generator_alone():
    def model():
        flat = pyro.sample("flat", dist.ImproperUniform(dist.constraints.positive, (), ()))
        pyro.sample("y", dist.Normal(sample_mu(), flat), obs=Y)

    mcmc = noise_run(model)
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="lack the latent site 'flat'"):
        data = to_arviz(mcmc)
    assert "log_likelihood" not in group_names(data) and "y" in data["observed_data"]
    assert torch.equal(torch.get_rng_state(), state)


def test_groups_that_do_not_apply_are_absent():
    data = to_arviz(noise_run(unplated), log_likelihood=False)
    assert group_names(data) - {""} == {"posterior", "sample_stats", "observed_data"}
    assert group_names(to_arviz(noise_run(None))) - {""} == {"posterior", "sample_stats"}


def test_widened_draws_get_their_dtype_back():
    def model():
        pyro.sample("wide", dist.Normal(Y.double(), 1.0))
        pyro.deterministic("product", Y @ pyro.sample("narrow", dist.Normal(Y, 1.0)))

    posterior = to_arviz(noise_run(model, {"wide": Y.double(), "narrow": Y}))["posterior"]
    assert (posterior["wide"].dtype, posterior["narrow"].dtype) == (np.float64, np.float32)


def test_awkward_names_lose_no_variable():
    def model():
        with pyro.plate("mu", 3):
            pyro.deterministic("a/b", pyro.sample("draw", dist.Normal(0.0, 1.0)))
        sample_mu()

    with pytest.warns(UserWarning, match="cannot hold a variable"):
        posterior = to_arviz(noise_run(model, {"draw": Y, "mu": Y[0]}))["posterior"]
    assert set(posterior.data_vars) == {"draw_", "a.b", "mu"}
    assert posterior["a.b"].dims == ("chain", "draw", "mu_")


def test_extract_takes_a_plate_called_sample():
    def model():
        with pyro.plate("sample", 3):
            sample_mu()

    mcmc = noise_run(model, {"mu": Y})
    found = az.extract(to_arviz(mcmc, coords={"sample": ["a", "b", "c"]}), var_names="mu")
    assert_array_equal(found.sel(sample_="b"), mcmc.get_samples()["mu"][:, 1])


def test_extract_keeps_a_site_called_sample():
    mcmc = noise_run(lambda: pyro.sample("sample", dist.Normal(0.0, 1.0)), {"sample": Y[0]})
    with pytest.warns(UserWarning, match="cannot hold a variable"):
        found = az.extract(to_arviz(mcmc), var_names="sample_")
    assert_array_equal(found, mcmc.get_samples()["sample"])


def penalised():
    mu = sample_mu()
    pyro.factor("penalty", -mu.abs())
    with pyro.plate("school", 3):
        theta = pyro.sample("theta", dist.Normal(mu, 2.0).expand([2]).to_event(1))
        pyro.sample("y", dist.Normal(theta[:, 0], 1.0), obs=Y)


def test_the_log_prior_has_each_latent_given_its_parents():
    mcmc = noise_run(penalised, {"mu": Y[0], "theta": torch.zeros(3, 2)})
    mu, theta = map(mcmc.get_samples(group_by_chain=True).get, ("mu", "theta"))
    dims = {"theta": ["school", "term"]}
    assert "log_prior" not in group_names(to_arviz(mcmc, log_likelihood="y"))
    found = to_arviz(mcmc, log_likelihood="y", log_prior=True, dims=dims)["log_prior"]
    assert set(found.data_vars) == {"mu", "theta"}
    assert found["theta"].dims == ("chain", "draw", "school")
    assert_allclose(found["mu"], dist.Normal(0.0, 1.0).log_prob(mu), rtol=1e-5)
    expected = dist.Normal(mu[..., None, None], 2.0).log_prob(theta).sum(-1)
    assert_allclose(found["theta"], expected, rtol=1e-5)

    named = to_arviz(mcmc, log_likelihood="y", log_prior=["m*", "penalty"])["log_prior"]
    assert set(named.data_vars) == {"mu", "penalty"}
    assert_allclose(named["penalty"], -mu.abs())
    with pytest.raises(ValueError, match="log_prior names 'y'"):
        to_arviz(mcmc, log_likelihood="y", log_prior="y")


def test_the_log_prior_of_a_latent_in_a_scan():
    def step(level, y):
        level = pyro.sample("level", dist.Normal(level, 1.0))
        pyro.sample("y", dist.Normal(level, 1.0), obs=y)
        return level, level

    mcmc = noise_run(lambda: scan(step, torch.zeros(()), Y), {"level": Y})
    level = mcmc.get_samples(group_by_chain=True)["level"]
    expected = dist.Normal(0.0, 1.0).log_prob(level.diff(prepend=torch.zeros(2, 6, 1)))
    assert_allclose(to_arviz(mcmc, log_prior=True)["log_prior"]["level"], expected, rtol=1e-5)


def test_the_log_prior_needs_every_latent():
    with pytest.raises(ValueError, match="log_prior needs the draws of 'theta'"):
        with pytest.warns(UserWarning, match="lack the latent"):
            to_arviz(noise_run(penalised), log_prior=True)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dims": {"mu": ["extra"]}}, r"dims\['mu'\].*shape \(\)"),
        ({"dims": {"y": ["mu"]}}, "'mu', a name that is taken"),
        ({"dims": {"y": ["row"]}, "coords": {"row": [1, 2]}}, r"coords\['row'\].*3 labels"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        to_arviz(noise_run(unplated), **options)


def test_runs_without_draws_are_refused():
    with pytest.raises(ValueError, match="mcmc.run"):
        to_arviz(MCMC(NUTS(unplated), 5))
    with pytest.raises(TypeError, match="StreamingMCMC"):
        to_arviz(StreamingMCMC(NUTS(unplated), 5))


def test_importing_does_not_import_arviz():
    check = "import sys, pyro_samplers.export; assert not {'arviz', 'xarray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
