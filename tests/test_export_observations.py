"""The export of masked, censored and mixed data, against SciPy."""

import math
import warnings

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro import poutine
from scipy import stats

from pyro_samplers import to_arviz
from tests.test_export import KEEP, Y, fresh_state, noise_run, sample_mu  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:num_chains")


def log_survival(mu, time):
    return torch.log1p(-dist.LogNormal(mu, 1.0).cdf(time))


def censored_by_masks():
    mu = sample_mu()
    pyro.factor("penalty", -(mu**2))
    with pyro.plate("row", 3):
        pyro.sample("t", dist.LogNormal(mu, 1.0).mask(KEEP), obs=Y)
        with poutine.mask(mask=~KEEP):
            pyro.factor("t_censored", log_survival(mu, Y))


def censored_by_indexing():
    mu = sample_mu()
    pyro.sample("t", dist.LogNormal(mu, 1.0), obs=Y[KEEP])
    pyro.factor("t_censored", log_survival(mu, Y[~KEEP]))


def censored_in_a_loop():
    mu = sample_mu()
    for i in pyro.plate("row", 3):
        if KEEP[i]:
            pyro.sample(f"t_{i}", dist.LogNormal(mu, 1.0), obs=Y[i])
        else:
            pyro.factor(f"t_censored_{i}", log_survival(mu, Y[i]))


def censored_by_hazard():
    mu = sample_mu()
    for i in pyro.plate("row", 3):
        pyro.factor(f"t_survives_{i}", survival := log_survival(mu, Y[i]))
        pyro.factor(f"t_dies_{i}", KEEP[i] * (dist.LogNormal(mu, 1.0).log_prob(Y[i]) - survival))


def draws_of_mu(mcmc):
    return mcmc.get_samples(group_by_chain=True)["mu"].numpy()[..., None]


def only_likelihood(mcmc, names, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        data = to_arviz(mcmc, log_likelihood=names, **options)
    (variable,) = data["log_likelihood"].data_vars.values()
    return variable


@pytest.mark.parametrize(
    "model, order, dim",
    [
        (censored_by_masks, [0, 1, 2], "row"),
        (censored_by_indexing, [0, 2, 1], "observation"),
        (censored_in_a_loop, [0, 1, 2], "observation"),
        (censored_by_hazard, [0, 1, 2], "observation"),
    ],
)
def test_censored_rows_count_however_they_are_written(model, order, dim):
    mcmc = noise_run(model)
    times = stats.lognorm(1.0, scale=np.exp(draws_of_mu(mcmc)))
    found = only_likelihood(mcmc, "t*")
    assert_allclose(found, np.where(KEEP, times.logpdf(Y), times.logsf(Y))[..., order], atol=1e-4)
    assert found.dims[2:] == (dim,)


def test_a_likelihood_that_would_mislead_warns():
    with pytest.warns(
        UserWarning, match="factor 'penalty', 't_censored'; the masked entries of 't'"
    ):
        to_arviz(noise_run(censored_by_masks))


def test_a_likelihood_that_rounds_to_zero_warns():
    mcmc = noise_run(lambda: pyro.factor("far", log_survival(sample_mu(), torch.tensor(1e6))))
    with pytest.warns(UserWarning, match="'far' is not finite"):
        to_arviz(mcmc, log_likelihood="far")


def with_gaps():
    mu = sample_mu()
    with pyro.plate("row", 3):
        x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=Y.where(KEEP, math.nan), obs_mask=KEEP)
        pyro.sample("y", dist.Normal(x, 1e-3), obs=Y)
        label = torch.tensor([1, -1, 0])
        pyro.sample("c", dist.Categorical(logits=mu * torch.arange(2)).mask(KEEP), obs=label)


@pytest.fixture
def gaps():
    return noise_run(with_gaps, {"mu": Y[0], "x_unobserved": Y}, draws=50)


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_missing_rows_are_no_observations(gaps):
    expected = stats.logistic.logcdf(draws_of_mu(gaps) * [1, -1])
    assert_allclose(only_likelihood(gaps, "c", dims={"c": ["row"]}), expected, atol=1e-5)
    assert_allclose(only_likelihood(gaps, "x")[0, 0], stats.norm.logpdf(Y[KEEP]), rtol=1e-6)
    assert az.loo(to_arviz(gaps, log_likelihood="c")).n_data_points == 2


def test_idle_entries_of_obs_mask_hold_the_data(gaps):
    posterior = to_arviz(gaps, log_likelihood=False)["posterior"]
    assert_array_equal(posterior["x_unobserved"], posterior["x"])


@pytest.mark.parametrize("group", ["prior_predictive", "posterior_predictive"])
def test_covariates_keep_their_data_if_only_the_outcome_is_named(gaps, group):
    simulated = to_arviz(gaps, log_likelihood=False, **{group: "y"})[group]
    assert list(simulated.data_vars) == ["y"]
    assert np.abs(simulated["y"].values - Y.numpy())[..., KEEP.numpy()].max() < 0.01


def mixture(coupling=0.0):
    mu = sample_mu()
    with pyro.plate("row", 3), poutine.mask(mask=KEEP):
        z = pyro.sample("z", dist.Categorical(torch.tensor([0.2, 0.8])))
        pyro.sample("y", dist.Normal(mu + Y[z] + coupling * z.sum(), 1.0), obs=Y)


def mixture_in_a_loop():
    mu = sample_mu()
    for i in pyro.plate("row", 3):
        if KEEP[i]:
            z = pyro.sample(f"z_{i}", dist.OneHotCategorical(torch.tensor([0.2, 0.8])))
            pyro.sample(f"y_{i}", dist.Normal(mu + Y[:2] @ z, 1.0), obs=Y[i])


@pytest.mark.parametrize(
    "model, has_draws", [(mixture, True), (mixture, False), (mixture_in_a_loop, False)]
)
def test_assignments_are_summed_out(model, has_draws):
    mcmc = noise_run(model)
    if has_draws:
        mcmc._samples["z"] = torch.randint(2, (2, 6, 3)).float()
    with pytest.warns(UserWarning, match=r"log_likelihood takes some of \['y.*'z"):
        to_arviz(mcmc)
    residual = Y[KEEP].numpy() - draws_of_mu(mcmc)
    expected = np.log(0.2 * stats.norm.pdf(residual - 1) + 0.8 * stats.norm.pdf(residual - 2))
    assert_allclose(only_likelihood(mcmc, ["y*", "z*"]), expected, rtol=1e-5)


def test_assignments_can_be_drawn_afresh():
    data = to_arviz(noise_run(mixture), log_likelihood=False, posterior_predictive=["y", "z"])
    assert data["posterior_predictive"]["y"].shape == data["posterior_predictive"]["z"].shape


@pytest.mark.parametrize(
    "names, message",
    [
        (["y", "z"], "because 'y' depends on it too, or on other rows"),
        (["y", "z", "mu"], "cannot sum out 'z', 'mu'"),
        ("y", "needs the draws of 'z'"),
        ("z", "at least one of 'y'"),
        ("why", "names 'why'. Choose from 'y'"),
    ],
)
def test_what_cannot_be_an_observation_is_refused(names, message):
    with pytest.raises(ValueError, match=message):
        to_arviz(noise_run(lambda: mixture(coupling=1.0)), log_likelihood=names)
