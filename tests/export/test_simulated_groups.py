"""The prior and predictive groups of the export, and ArviZ's functions on it."""

import arviz as az
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray
from matplotlib import pyplot

from pyro_samplers import Langevin, to_arviz
from tests.checks import assert_moments
from tests.running import Y, mean_and_rate, run, standard_normal

EVERYTHING = {"prior": True, "prior_predictive": True, "posterior_predictive": True}


def model(y, given=1.0):  # the keyword is also one of ancestral_sample's
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.deterministic("twice", 2 * mu)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, given), obs=y)


def exported(noise=1.0):
    mcmc = run(Langevin(model), Y, draws=1000, num_chains=2)
    mcmc.run(Y, given=noise)
    return to_arviz(mcmc, coords={"rows": list("abc")}, num_prior_samples=3000, **EVERYTHING)


def test_groups_have_the_right_distributions():
    data = exported()
    prior, before, after = data["prior"], data["prior_predictive"], data["posterior_predictive"]
    assert (set(prior), set(before), set(after)) == ({"mu", "twice"}, {"y"}, {"y"})
    assert before["y"].shape == (1, 3000, 3) and after["y"].shape == (2, 1000, 3)
    assert list(after["y"]["rows"]) == list("abc")
    assert_moments(prior["twice"].values, 0.0, 2.0)
    assert_moments(after["y"].values, 1.5, 1.25**0.5)
    # Each row of data comes from the same row of latents.
    assert_moments((before["y"] - prior["mu"]).values, 0.0, 1.0)
    assert_moments((after["y"] - data["posterior"]["mu"]).values, 0.0, 1.0)


def test_arviz_takes_the_export(tmp_path):
    data = exported()
    assert list(az.summary(data).index) == ["mu", "twice"]
    az.plot_trace(data)
    az.plot_rank(data)
    assert len(pyplot.get_fignums()) >= 2
    pyplot.close("all")
    assert az.compare({"wide": exported(noise=20.0), "right": data}).index[0] == "right"
    data.to_netcdf(str(tmp_path / "run.nc"))
    loaded = az.from_netcdf(str(tmp_path / "run.nc"))
    for group in "posterior", "sample_stats", "log_likelihood", "observed_data", *EVERYTHING:
        xarray.testing.assert_identical(loaded[group], data[group])
    assert (az.loo(loaded, pointwise=True).pareto_k == az.loo(data, pointwise=True).pareto_k).all()


def test_groups_come_only_on_request():
    data = to_arviz(run(Langevin(model), Y, draws=10), prior_predictive=True)
    assert [group for group in EVERYTHING if hasattr(data, group)] == ["prior_predictive"]


def test_what_cannot_be_simulated_is_refused():
    partial = run(Langevin(mean_and_rate), Y, draws=10, save_params=["mu"])
    with pytest.raises(ValueError, match="needs the draws of 'rate'"):
        to_arviz(partial, log_likelihood=False, posterior_predictive=True)
    with pytest.raises(ValueError, match="needs an observed site"):
        to_arviz(run(Langevin(standard_normal), draws=10), prior_predictive=True)
    kernel = Langevin(potential_fn=lambda params: params["x"] ** 2)
    with pytest.raises(ValueError, match="'prior' needs a model"):
        to_arviz(run(kernel, draws=10, initial_params={"x": torch.tensor(0.0)}), prior=True)
