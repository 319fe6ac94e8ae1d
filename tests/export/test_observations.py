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
from tests.export.test_convert import (  # noqa: F401
    KEEP,
    Y,
    fresh_state,
    group_names,
    noise_run,
    normal_log_likelihood,
    sample_mu,
)

pytestmark = pytest.mark.filterwarnings("ignore:num_chains")


def log_survival(mu, time):
    return torch.log1p(-dist.LogNormal(mu, 1.0).cdf(time))


def censored_by_masks():
    mu = sample_mu()
    with pyro.plate("row", 3):
        pyro.sample("t", dist.LogNormal(mu, 1.0).mask(KEEP), obs=Y)
        with poutine.mask(mask=~KEEP):
            pyro.factor("t_censored", log_survival(mu, Y))


def censored_with_no_plate():
    mu = sample_mu()
    with poutine.mask(mask=~KEEP):
        pyro.factor("t_censored", log_survival(mu, Y))
    pyro.sample("t", dist.LogNormal(mu, 1.0).mask(KEEP), obs=Y)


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
    "model, names, order, dim",
    [
        (censored_by_masks, True, [0, 1, 2], "row"),
        (censored_by_masks, ["t", "t_censored"], [0, 1, 2], "row"),
        (censored_with_no_plate, True, [1, 0, 2], "observation"),
        (censored_in_a_loop, True, [0, 1, 2], "observation"),
        (censored_by_indexing, "*", [0, 2, 1], "observation"),
        (censored_by_hazard, "t*", [0, 1, 2], "observation"),
    ],
)
def test_censored_rows_count_however_they_are_written(model, names, order, dim):
    mcmc = noise_run(model)
    times = stats.lognorm(1.0, scale=np.exp(draws_of_mu(mcmc)))
    found = only_likelihood(mcmc, names)
    assert_allclose(found, np.where(KEEP, times.logpdf(Y), times.logsf(Y))[..., order], atol=1e-4)
    assert found.dims[2:] == (dim,)


def test_loo_of_censored_and_missing_rows_is_that_of_leaving_each_out():
    """Exponential times under a Gamma prior, whose leave-one-out predictions are Lomax."""
    time, kind = torch.linspace(0.1, 2.0, 30), torch.arange(30) % 3
    died, censored = kind == 0, kind == 1

    def model():
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("row", 30):
            pyro.sample("t", dist.Exponential(rate).mask(died), obs=time)
            with poutine.mask(mask=censored):
                pyro.factor("survived", -rate * time)

    shape, exposure = 2.0 + died.sum(), 1.0 + time[died | censored].sum()
    mcmc = noise_run(model, {"rate": Y[0]})
    rates = dist.Gamma(shape, exposure).sample((2, 2000))
    mcmc._samples = {"rate": rates}
    others = stats.lomax((shape - 1.0 * died).numpy(), scale=(exposure - time).numpy())
    exact = np.where(died, others.logpdf(time), others.logsf(time))[kind < 2]
    data = to_arviz(mcmc)
    loo = az.loo(data, pointwise=True)
    weights = np.exp(-data["log_likelihood"]["t"].values.reshape(4000, 20))
    error = weights.std(0) / weights.mean(0) / math.sqrt(4000)
    found = loo.loo_i if hasattr(loo, "loo_i") else loo.elpd_i  # ArviZ 0.23 or 1.x
    assert (np.abs(found.values - exact) < 4 * error).all()


def penalised(in_rows):
    mu = sample_mu()
    with pyro.plate("row", 3):
        pyro.sample("t", dist.Normal(mu, 1.0).mask(KEEP), obs=Y)
        if in_rows:
            pyro.factor("t_penalty", -((mu - Y) ** 2))
    if not in_rows:
        pyro.factor("t_penalty", -(mu**2))


def penalised_groups():
    mu = sample_mu()
    for i in pyro.plate("group", 2):
        pyro.factor(f"t_penalty_{i}", -(mu**2))
        pyro.sample(f"t_{i}", dist.Normal(mu, 1.0), obs=Y)


@pytest.mark.parametrize(
    "model",
    [censored_by_indexing, lambda: penalised(True), lambda: penalised(False), penalised_groups],
)
def test_loo_refuses_while_a_factor_may_be_a_prior(model):
    with pytest.warns(UserWarning, match="factor 't_.*' may be likelihood or prior"):
        data = to_arviz(noise_run(model))
    with pytest.raises(TypeError, match="several log likelihood"):
        az.loo(data)


def test_a_factor_is_never_the_only_variable_unasked():
    def model():
        pyro.factor("penalty", -(sample_mu() ** 2))
        pyro.sample("y", dist.Normal(0.0, 1.0).mask(Y < 0), obs=Y)

    with pytest.warns(UserWarning, match="may be likelihood or prior"):
        assert "log_likelihood" not in group_names(to_arviz(noise_run(model)))


def test_a_loop_gives_a_variable_for_each_outcome():
    def model():
        mu = sample_mu()
        for t in pyro.markov(range(3)):
            pyro.sample(f"y_{t}", dist.Normal(mu, 1.0), obs=Y[t])
        for i in pyro.plate("row", 3):
            if KEEP[i]:
                pyro.sample(f"a_{i}", dist.Normal(mu, 1.0), obs=Y[i])
            pyro.sample(f"b_{i}", dist.Normal(mu, 1.0), obs=Y[i])
        with pyro.plate("pair", 3):
            pyro.sample("c_1", dist.Normal(mu, 1.0), obs=Y)
            pyro.sample("c_2", dist.Normal(mu, 1.0), obs=Y)

    mcmc = noise_run(model)
    found, expected = to_arviz(mcmc)["log_likelihood"], normal_log_likelihood(mcmc)
    assert list(found.data_vars) == ["y_0", "a_0", "b_0", "c_1", "c_2"]
    for name, terms in found.data_vars.items():
        assert_allclose(terms, expected[..., KEEP] if name == "a_0" else expected, rtol=1e-6)


@pytest.mark.parametrize("way", ["mask", "obs_mask", "imputed"])
def test_missing_outcomes_are_dropped_unasked(way):
    def model():
        fn, y = dist.Normal(sample_mu(), 1.0), Y.where(KEEP, math.nan)
        with pyro.plate("row", 3):
            if way == "imputed":
                y = Y.where(KEEP, pyro.sample("y_unobserved", fn.mask(False)))
            options = {"obs_mask": KEEP} if way == "obs_mask" else {}
            pyro.sample("y", fn.mask(KEEP) if way == "mask" else fn, obs=y, **options)

    mcmc = noise_run(model, None if way == "mask" else {"mu": Y[0], "y_unobserved": Y})
    assert_allclose(only_likelihood(mcmc, True), normal_log_likelihood(mcmc)[..., KEEP], rtol=1e-6)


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
    residual = Y[KEEP].numpy() - draws_of_mu(mcmc)
    expected = np.log(0.2 * stats.norm.pdf(residual - 1) + 0.8 * stats.norm.pdf(residual - 2))
    for names in True, ["z*", "y*"]:
        assert_allclose(only_likelihood(mcmc, names), expected, rtol=1e-5)


def test_a_component_adds_nothing_outside_its_support():
    def model():
        sample_mu()
        with pyro.plate("row", 3):
            z = pyro.sample("z", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Pareto(0.5 + 2 * z, 2.0), obs=Y)

    expected = np.log(stats.pareto.pdf(Y[:, None], 2.0, scale=[0.5, 2.5]).mean(1))
    assert_allclose(only_likelihood(noise_run(model), True)[0, 0], expected, rtol=1e-5)


def test_assignments_that_reach_other_rows_are_conditioned_on():
    mcmc = noise_run(lambda: mixture(coupling=1.0))
    z = mcmc._samples["z"] = torch.randint(2, (2, 6, 3))
    expected = stats.norm.logpdf((Y - Y[z] - z.sum(-1, keepdim=True)).numpy() - draws_of_mu(mcmc))
    assert_allclose(only_likelihood(mcmc, True), expected[..., KEEP], rtol=1e-5)


@pytest.mark.parametrize("site_dim, visit_dim", [(-2, -1), (-1, -2)])
def test_a_named_latent_of_an_outer_plate_makes_its_rows_the_observations(site_dim, visit_dim):
    seen = torch.tensor([[0, 0, 0], [1, 0, math.nan], [math.nan] * 3, [math.nan, 0, 0]])

    def occupancy():
        chance, y = sample_mu().sigmoid(), seen if site_dim == -2 else seen.T
        with pyro.plate("site", 4, dim=site_dim):
            z = pyro.sample("z", dist.Bernoulli(0.3))
            with pyro.plate("visit", 3, dim=visit_dim):
                pyro.sample("y", dist.Bernoulli(z * chance).mask(~y.isnan()), obs=y)

    mcmc = noise_run(occupancy)
    p = stats.logistic.cdf(draws_of_mu(mcmc))
    expected = 0.3 * p ** [0, 1, 0] * (1 - p) ** [3, 1, 2] + 0.7 * np.array([1, 0, 1])
    assert_allclose(only_likelihood(mcmc, ["y", "z"]), np.log(expected), rtol=1e-4)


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


@pytest.mark.parametrize("with_other", [False, True])
def test_rows_that_are_left_keep_their_plate_and_labels(with_other):
    def model():
        mu = sample_mu()
        with pyro.plate("patient", 3):
            pyro.sample("y", dist.Normal(mu, 1.0).mask(KEEP), obs=Y)
            if with_other:
                pyro.sample("w", dist.Normal(mu, 1.0), obs=Y)

    mcmc, names = noise_run(model), np.array(["Ann", "Bo", "Cy"])
    group = to_arviz(mcmc, coords={"patient": names})["log_likelihood"]
    assert_allclose(group["y"], normal_log_likelihood(mcmc)[..., KEEP], rtol=1e-6)
    assert_array_equal(group["y_patient" if with_other else "patient"], names[KEEP])
    if with_other:
        assert_array_equal(group["w"]["patient"], names)
