"""Errors name the site or option and say what to do. A bad proposal is only a rejection."""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide

from pyro_samplers import (
    MCMC,
    SIR,
    Langevin,
    MetropolisHastings,
    ModelError,
    PlainLangevin,
    SamplingWarning,
)
from pyro_samplers.proposals import Blocks, Fitted, Independent, Mixture, Prior, RandomWalk
from tests.checks import assert_posterior
from tests.running import (
    Y,
    draws_of,
    each_backend,
    each_driver,
    each_exact_kernel,
    each_kernel,
    mean_and_rate,
    normal_mean,
    run,
    standard_normal,
)

NORMAL = dist.Normal(0.0, 1.0)


def nan_in_the_data():
    normal_mean(torch.tensor([1.0, math.nan]))


def nan_in_a_covariate():
    slope = pyro.sample("slope", NORMAL)
    pyro.sample("y", dist.Normal(slope * torch.tensor([1.0, math.nan, 2.0]), 1.0), obs=Y)


def impossible_everywhere():
    pyro.factor("wall", pyro.sample("x", NORMAL) - math.inf)


def changing_sites():
    if pyro.sample("x", NORMAL) > 0:
        pyro.sample("extra", NORMAL)


def subsampled():
    mu = pyro.sample("mu", NORMAL)
    with pyro.plate("rows", 3, subsample_size=2) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=Y[rows])


@each_kernel
@each_driver
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nan_in_the_data, "site 'y' have 1 NaN.*Remove them"),
        (nan_in_a_covariate, "nan at 'y'.*NaN in the inputs"),
        (impossible_everywhere, "-inf at 'wall'.*init_to_value"),
        (changing_sites, "'extra' appears in only some runs.*torch.where"),
        (subsampled, "'rows' subsamples.*Remove subsample_size"),
    ],
)
def test_model_that_cannot_be_sampled(kernel_class, driver, model, message):
    with pytest.raises(ModelError, match=message):
        run(kernel_class(model), draws=100, warmup=20, driver=driver)


@each_driver
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mu": 0.0}, "initial_params lacks 'rate'.*'mu', 'rate'"),
        ({"mu": 0.0, "rate": 0.0, "rat": 0.0}, "initial_params has the unknown 'rat'"),
        ({"mu": [0.0, 1.0], "rate": 0.0}, r"initial_params\['mu'\] has shape \(2,\). Give it"),
        ({"mu": math.nan, "rate": 0.0}, r"initial_params\['mu'\] holds NaN"),
        ({"mu": 0.0, "rate": 1e4}, "not finite at the start.*'rate'"),
    ],
)
def test_bad_initial_params(driver, given, message):
    tensors = {name: torch.tensor(value) for name, value in given.items()}
    with pytest.raises(ValueError, match=message):
        run(Langevin(mean_and_rate), Y, driver=driver, initial_params=tensors)


@pytest.mark.parametrize("wrap", [list, np.array, pd.Series])
def test_data_that_are_no_tensor(wrap):
    with pytest.raises(ModelError, match="site 'y' are a .*torch.as_tensor"):
        run(Langevin(normal_mean), wrap([1.0, 2.0]))


@each_driver
def test_potential_needs_initial_params(driver):
    with pytest.raises(ModelError, match="Pass MCMC initial_params"):
        run(Langevin(potential_fn=lambda params: params["x"] ** 2), driver=driver)


def test_start_outside_the_support():
    strategy = autoguide.init_to_value(values={"rate": torch.tensor(-1.0)})
    with pytest.raises(ModelError, match="'rate' is not finite or is outside its support"):
        run(Langevin(mean_and_rate, init_strategy=strategy), Y)


@pytest.mark.parametrize(
    ("kernel_class", "option", "value"),
    [
        (Langevin, "step_size", 0),
        (Langevin, "step_size", math.nan),
        (Langevin, "step_size", "0.1"),
        (Langevin, "num_steps", 1.5),
        (Langevin, "target_accept_prob", 80),
        (Langevin, "thinning", 0),
        (Langevin, "thinning", True),
        (Langevin, "backend", "cuda"),
        (Langevin, "init_strategy", "median"),
        (Langevin, "potential_fn", standard_normal),
        (Langevin, "transforms", ["x"]),
        (PlainLangevin, "step_size", -1.0),
        (MetropolisHastings, "proposal", "walk"),
        (MetropolisHastings, "proposal", RandomWalk),
        (SIR, "proposal", RandomWalk()),
        (SIR, "proposal", Mixture([Prior(), RandomWalk()])),
        (SIR, "num_candidates", 0),
        (SIR, "local_moves", -1),
    ],
)
def test_bad_kernel_option(kernel_class, option, value):
    with pytest.raises(ValueError, match=option):
        kernel_class(standard_normal, **{option: value})


@each_kernel
def test_unknown_option_lists_the_known_ones(kernel_class):
    with pytest.raises(TypeError, match=f"{kernel_class.__name__} .*'tree_size'.*'thinning'"):
        kernel_class(standard_normal, tree_size=5)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("num_samples", 0),
        ("num_samples", 1e3),
        ("warmup_steps", -1),
        ("num_chains", 0),
        ("num_threads", 0),
        ("initial_params", {"x": torch.zeros(3)}),
        ("initial_params", torch.zeros(2)),
        ("save_params", ["z"]),
        ("hook_fn", "print"),
    ],
)
def test_bad_driver_option(option, value):
    options = {"num_samples": 5, "num_chains": 2, "disable_progbar": True, option: value}
    with pytest.raises(ValueError, match=option):
        MCMC(Langevin(standard_normal), **options).run()


def test_kernel_class_in_place_of_a_kernel():
    with pytest.raises(ValueError, match=r"kernel must be.*Langevin\(model\)"):
        MCMC(Langevin, 10)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: RandomWalk(-1.0), "scale must be positive"),
        (lambda: RandomWalk("wide"), "scale must hold numbers"),
        (lambda: RandomWalk([1.0, 1.0, 1.0]), r"scale has shape \(3,\)"),
        (lambda: RandomWalk({"mu": 1.0}), "scale names 'mu'.*'mu', 'rate'"),
        (lambda: RandomWalk(1.0, covariance=np.eye(2)), "only one of"),
        (lambda: RandomWalk(covariance=np.eye(3)), r"covariance.*shape \(2, 2\)"),
        (lambda: RandomWalk(covariance=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: RandomWalk(covariance=[[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: RandomWalk(covariance=[[math.inf, 0], [0, 1]]), "covariance must be"),
        (lambda: Fitted(df=0), "df must be"),
        (lambda: Mixture([]), "list of proposals"),
        (lambda: Mixture([Prior()], weights=[1, 1]), "weights must have one entry"),
        (lambda: Mixture([Prior()], weights=1.0), "weights must have one entry"),
        (lambda: Mixture([Prior(), Prior()], weights=[1, -1]), "weights must be"),
        (lambda: Blocks({"rat": Prior()}), "Blocks names 'rat'.*'mu', 'rate'"),
        (lambda: Independent({"mu": 1.0}), "takes a torch distribution"),
        (lambda: {"mu": NORMAL}, "Give one for each of 'mu', 'rate'"),
        (lambda: dist.Normal(torch.zeros(3), 1.0), r"shape \(3,\). Give it shape \(2,\)"),
        (lambda: dist.Poisson(1.0), "is discrete"),
        (lambda: lambda y: pyro.sample("mu", NORMAL), "guide does not sample 'rate'"),
        (lambda: autoguide.AutoDelta(mean_and_rate), "point mass.*AutoNormal"),
        (lambda: autoguide.AutoLaplaceApproximation(mean_and_rate), "point mass.*AutoNormal"),
        (lambda: autoguide.AutoNormalizingFlow(mean_and_rate, dist.transforms.planar), "inverse"),
        (lambda: Blocks({"mu": autoguide.AutoNormal(mean_and_rate)}), "guide also samples 'rate"),
    ],
)
def test_bad_proposal(build, message):
    with pytest.raises(ValueError, match=message):
        run(MetropolisHastings(mean_and_rate, proposal=build()), Y, draws=5, warmup=0)


def test_improper_prior_is_no_proposal():
    def model():
        x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.factor("y", -(x**2))

    with pytest.raises(ModelError, match="'x' is improper.*another proposal"):
        run(SIR(model, proposal=Prior()))


def reversed_view(values):
    return np.array(values[::-1])[::-1]


def labelled_series(values):
    return pd.Series(values, index=range(10, 10 + len(values)))


@pytest.mark.parametrize("wrap", [list, tuple, np.array, reversed_view, labelled_series])
def test_options_and_starts_may_be_any_kind_of_array(wrap):
    def model():
        pyro.sample("x", NORMAL.expand([2]).to_event(1))

    def seeded(wrap):
        pyro.set_rng_seed(1)
        walks = [RandomWalk(wrap([1.0, 2.0])), RandomWalk({"x": wrap([0.5, 0.25])})]
        kernel = MetropolisHastings(model, proposal=Mixture(walks, wrap([1.0, 3.0])))
        one = run(kernel, draws=9, warmup=0, initial_params={"x": wrap([1, 2])})
        kernel = MetropolisHastings(standard_normal, thinning=np.int64(2))
        starts = {"x": wrap([1.0, 2.0])}
        two = run(kernel, draws=9, warmup=0, num_chains=np.int64(2), initial_params=starts)
        return draws_of(one, "x"), draws_of(two, "x")

    torch.testing.assert_close(seeded(wrap), seeded(torch.tensor), rtol=0, atol=0)


@pytest.mark.parametrize("table", [np.array, pd.DataFrame])
def test_tables_as_covariance_and_as_starts(table):
    def potential(params):
        return params["x"].square().sum()

    proposal = RandomWalk(covariance=table([[1e-12, 0.0], [0.0, 1e-12]]))
    starts = {"x": table([[1.0, 2.0], [3.0, 4.0]])}
    kernel = MetropolisHastings(potential_fn=potential, proposal=proposal)
    mcmc = run(kernel, draws=1, warmup=0, num_chains=2, initial_params=starts)
    np.testing.assert_allclose(draws_of(mcmc, "x")[:, 0], starts["x"], atol=1e-4)


HALF_NORMAL = {"x": (math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi))}


def nan_below_zero():
    pyro.factor("root", 0 * pyro.sample("x", NORMAL).sqrt())


def infinite_below_zero():
    pyro.factor("spike", torch.where(pyro.sample("x", NORMAL) < 0, math.inf, 0.0))


def cholesky_fails_below_zero():
    matrix = pyro.sample("x", NORMAL) * torch.eye(2)
    pyro.factor("root", 0 * torch.linalg.cholesky(matrix).sum())


@each_exact_kernel
@each_backend
@pytest.mark.parametrize("model", [nan_below_zero, infinite_below_zero, cholesky_fails_below_zero])
def test_trouble_at_a_proposal_is_a_rejection(kernel_class, backend, model):
    if backend == "native":
        mcmc = run(kernel_class(model, backend=backend))
        assert_posterior(mcmc, HALF_NORMAL)
    else:
        mcmc = run(kernel_class(model, backend=backend, thinning=1), draws=100, warmup=5)
    draws = draws_of(mcmc, "x")
    assert draws.min() >= 0 and len(draws.unique()) > 5


@each_exact_kernel
def test_a_false_peak_of_broken_arithmetic_is_a_rejection(kernel_class):
    def model():
        pyro.factor("spike", torch.where(pyro.sample("x", NORMAL) < 0, 1e30, 0.0))

    assert_posterior(run(kernel_class(model)), HALF_NORMAL)


@each_backend
def test_distributions_that_validate_cannot_crash_a_chain(backend):
    def model():
        scale = pyro.sample("x", NORMAL)
        pyro.sample("y", dist.Normal(0.0, scale, validate_args=True), obs=torch.tensor(1.0))

    made_while_validating = dist.Uniform(-2.0, 1.0).expand([1])
    proposal = Mixture([made_while_validating, RandomWalk(2.0)])
    mcmc = run(MetropolisHastings(model, proposal=proposal, backend=backend), draws=300, warmup=0)
    assert draws_of(mcmc, "x").min() > 0 and draws_of(mcmc, "x").max() > 1
    with pytest.raises(ValueError, match="support"):
        made_while_validating.log_prob(torch.tensor([3.0]))


@each_driver
def test_frozen_chain_warns(driver):
    kernel = MetropolisHastings(standard_normal, proposal=RandomWalk(1e9), thinning=1)
    with pytest.warns(SamplingWarning, match="never moved at 'x'"):
        run(kernel, draws=100, warmup=0, driver=driver)
