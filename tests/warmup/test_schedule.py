"""The shared warm-up, on posteriors that defeat a naive one."""

import math
import warnings
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import init_to_value
from scipy.signal import lfilter

from pyro_samplers import SIR, Langevin, MetropolisHastings, PlainLangevin, SamplingWarning
from pyro_samplers.geometry import LowRank, fit_metric, unit_metric
from pyro_samplers.transitions import Stats
from pyro_samplers.warmup import constants, schedule, windows
from pyro_samplers.warmup.mixing import worst_autocorrelation_time
from tests.checks import assert_mean, assert_moments, assert_probability
from tests.running import draws_of, each_exact_kernel, run, standard_normal

SCALES = torch.logspace(-8, 6, 8, dtype=torch.float64)


@pytest.fixture(autouse=True)
def float64_and_no_warnings():
    torch.set_default_dtype(torch.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("error", SamplingWarning)
        yield


def far_apart_scales():
    pyro.sample("x", dist.Normal(1 + 10 * SCALES, SCALES).to_event(1))


def ridge(size=4, width=1e-4):
    v = pyro.sample("v", dist.Normal(100.0, 100.0))
    pyro.sample("x", dist.Normal(v.expand(size), width).to_event(1))


def trap():
    weights = dist.Categorical(torch.tensor([1e-6, 1 - 1e-6]))
    pyro.sample("x", dist.MixtureSameFamily(weights, dist.Normal(torch.tensor([0.0, 12.0]), 0.5)))


def without_gradient(model):
    """The same density, with a gradient that points nowhere useful."""

    def opaque():
        for name, site in pyro.poutine.trace(model).get_trace().iter_stochastic_nodes():
            pyro.factor(f"{name}_nothing", 1e18 * (site["value"] - site["value"].detach()))

    return opaque


def evaluations_per_draw(mcmc):
    return mcmc.diagnostics()["sample stats"]["chain 0"]["n_steps"].mean()


@each_exact_kernel
def test_scales_fourteen_orders_apart(kernel_class):
    mcmc = run(kernel_class(far_apart_scales), draws=1000, warmup=1000)
    assert_moments(draws_of(mcmc, "x"), 1 + 10 * SCALES, SCALES)
    assert evaluations_per_draw(mcmc) < 20


@each_exact_kernel
def test_correlations_near_one(kernel_class):
    mcmc = run(kernel_class(ridge), draws=1000, warmup=1000)
    assert_moments(draws_of(mcmc, "v"), 100.0, 100.0)
    assert_moments(draws_of(mcmc, "x") - draws_of(mcmc, "v")[..., None], 0.0, 1e-4)
    assert evaluations_per_draw(mcmc) < 20


def test_a_ridge_in_too_many_dimensions_for_a_dense_metric():
    mcmc = run(Langevin(ridge), 300, 1.0, draws=1000, warmup=1000)
    assert_moments(draws_of(mcmc, "v"), 100.0, 100.0)
    assert evaluations_per_draw(mcmc) < 60


@pytest.mark.parametrize(
    ("model", "site", "mean", "sd"),
    [
        (far_apart_scales, "x", 1 + 10 * SCALES, SCALES),
        (ridge, "v", 100, 100),
        (trap, "x", 12, 0.5),
    ],
    ids=["scales", "ridge", "trap"],
)
def test_without_a_gradient(model, site, mean, sd):
    mcmc = run(MetropolisHastings(without_gradient(model)), draws=1000, warmup=1000, num_chains=2)
    assert_moments(draws_of(mcmc, site), mean, sd)


@each_exact_kernel
def test_a_negligible_mode_traps_no_chain(kernel_class):
    starts = {"x": torch.zeros(4)}
    mcmc = run(kernel_class(trap), draws=500, num_chains=4, initial_params=starts)
    assert_moments(draws_of(mcmc, "x"), 12.0, 0.5)


def test_a_better_mode_is_noticed_within_the_reach_of_a_wide_fit(monkeypatch):
    multistart = schedule.multistart

    def widened(runner, chain, starts):
        fit = chain.warmup.fit
        wide = fit._replace(metric=unit_metric(8 * fit.metric.scale))
        return multistart(runner, chain.noting(fit=wide), starts + 12)

    monkeypatch.setattr(schedule, "multistart", widened)
    mcmc = run(Langevin(trap), draws=500, num_chains=4, initial_params={"x": torch.zeros(4)})
    assert_moments(draws_of(mcmc, "x"), 12.0, 0.5)


def test_swapped_labels_that_the_priors_rule_out_trap_few_chains():
    y = torch.tensor(np.random.default_rng(0).normal([-1.0, 1.0] * 100, 0.6))

    def model():
        means = pyro.sample("means", dist.Normal(torch.tensor([-1.0, 1.0]), 0.5).to_event(1))
        with pyro.plate("row", len(y)):
            label = pyro.sample("label", dist.Categorical(torch.ones(2)))
            pyro.sample("y", dist.Normal(means[label], 0.6), obs=y)

    swapped = {"means": torch.tensor([1.0, -1.0]), "label": (y < 0).long()}
    kernel = Langevin(model, init_strategy=init_to_value(values=swapped))
    mcmc = run(kernel, draws=10, warmup=100, num_chains=20)
    assert (draws_of(mcmc, "means")[..., 0] < 0).double().mean() > 0.7


def test_chains_stay_in_modes_of_equal_mass_so_that_r_hat_shows_them():
    def twins():
        components = dist.Normal(torch.tensor([-20.0, 20.0]), 0.5)
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), components))

    starts = {"x": torch.tensor([-20.0, 20.0])}
    with pytest.warns(SamplingWarning, match="R-hat"):
        mcmc = run(Langevin(twins), draws=300, num_chains=2, initial_params=starts)
    assert draws_of(mcmc, "x").mean(1).tolist() == pytest.approx([-20, 20], abs=0.5)


@pytest.mark.parametrize(
    ("penalty", "share"),
    [
        (lambda x: torch.where(x > 0, 0.0, -3.0), 1 / (1 + math.exp(-3))),
        (lambda x: torch.where(x > 0, 0.0, -math.inf), 1.0),
        (lambda x: 0 * x.sqrt(), 1.0),
    ],
    ids=["jump", "wall", "NaN"],
)
def test_langevins_step_does_not_collapse_where_a_shorter_one_is_no_help(penalty, share):
    def model():
        pyro.factor("penalty", penalty(pyro.sample("x", dist.Normal(0.0, 1.0))))

    mcmc = run(Langevin(model), warmup=1000)
    assert_mean(draws_of(mcmc, "x"), (2 * share - 1) * math.sqrt(2 / math.pi))
    assert evaluations_per_draw(mcmc) < 200


def test_float32_underflow_in_torch_does_not_discredit_native_code():
    torch.set_default_dtype(torch.float32)
    kernel = MetropolisHastings(lambda: pyro.sample("x", dist.Gamma(0.01, 1.0)))
    for _ in range(6):
        mcmc = run(kernel, draws=1000)
        assert kernel.backend == "native"
    assert_probability(draws_of(mcmc, "x") < 1e-30, 1e-30**0.01 / math.gamma(1.01))


@pytest.mark.parametrize("kernel_class", [MetropolisHastings, SIR, Langevin, PlainLangevin])
def test_automatic_thinning_makes_draws_nearly_independent(kernel_class):
    x = draws_of(run(kernel_class(standard_normal), warmup=1000), "x")[0]
    assert np.corrcoef(x[1:], x[:-1])[0, 1] < 0.35


def test_dear_draws_are_thinned_less(monkeypatch):
    def thinning():
        torch.manual_seed(0)
        mcmc = run(Langevin(standard_normal, num_steps=1, step_size=0.1, adapt_step_size=False))
        return mcmc._chains.states[0].thinning, mcmc._chains.states[0].warmup.autocorrelation_time

    cheap, _ = thinning()
    monkeypatch.setattr("pyro_samplers.warmup.constants.WORK_PER_DRAW", 1)
    dear, time = thinning()
    assert time / 2 < dear < time < cheap


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
def test_no_window_is_repeated_once_the_budget_is_spent(monkeypatch):
    def slow_windows():
        made.clear()
        run(Langevin(ridge), draws=10, warmup=40)
        return len(made)

    made, update = [], windows.SlowWindows.update
    monkeypatch.setattr(windows.SlowWindows, "update", lambda *x: made.append(x) or update(*x))
    monkeypatch.setattr(constants, "STEADY_GROWTH", 0.0)  # so no fit is ever good enough
    assert slow_windows() == 2 + constants.EXTRA_SLOW_WINDOWS
    monkeypatch.setattr(constants, "WORK_PER_DRAW", 1)
    monkeypatch.setattr(constants, "LEAST_EVALUATIONS", 1)
    assert slow_windows() == 1


def test_a_log_density_that_ranges_widely_is_at_rest_only_if_it_keeps_coming_back():
    waves, climb = 100 * np.sin(np.arange(40.0)), np.linspace(-100, 100, 40)
    at_rest, climbing, lower = (
        SimpleNamespace(log_densities=x) for x in (waves, climb, waves - 300)
    )
    assert windows._recurs(at_rest, at_rest)
    assert not windows._recurs(climbing, at_rest)
    assert not windows._recurs(at_rest, lower)


def test_tuned_plain_langevin_keeps_standard_deviations_within_five_percent():
    draws = draws_of(run(PlainLangevin(far_apart_scales), draws=40_000, warmup=1000), "x")
    assert ((draws.std((0, 1)) / SCALES - 1).abs() < 0.05).all()


def test_tuned_plain_langevin_warns_where_it_cannot():
    def funnel():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.5))
        pyro.sample("x", dist.Normal(0.0, scale).expand([3]).to_event(1))

    with pytest.warns(SamplingWarning):
        mcmc = run(PlainLangevin(funnel), warmup=1000)
    # A chain may mix too slowly to meet the neck. If it does, it overshoots there.
    tuned, totals = mcmc._chains.states[0].transition, Stats(1000.0, 999.0, 1000.0, 0.0)
    assert not mcmc.kernel.concerns([tuned], totals)
    assert "more than 5%" in mcmc.kernel.concerns([tuned], totals._replace(divergences=1.0))[0]


def test_a_fit_is_exact_for_a_gaussian_from_draws_that_have_not_mixed():
    random = np.random.default_rng(0)
    factor = random.normal(size=(5, 5)) + 3 * np.eye(5)
    x = 7 + 30 * random.normal(size=(12, 5))
    fitted = fit_metric(x, -x @ np.linalg.inv(factor @ factor.T), unit_metric(np.ones(5)), 1, False)
    assert fitted.factor @ fitted.factor.T == pytest.approx(factor @ factor.T, abs=0.01)


@pytest.mark.parametrize("size", [3, 200])
def test_a_metrics_maps_are_consistent(size):
    random = np.random.default_rng(0)
    x = random.normal(size=(60, size)) + 30 * random.normal(size=(60, 1))
    g = -(x - x.mean(1, keepdims=True) * (1 - 1 / (1 + 900 * size)))
    metric = fit_metric(x, g, unit_metric(np.ones(size)), 1, True)
    assert isinstance(metric, LowRank) == (size > 128)
    eye = np.eye(size)
    factor = metric.colour(eye).T
    assert metric.whiten(factor.T) == pytest.approx(eye, abs=1e-9)
    assert metric.whiten_gradient(eye) == pytest.approx(factor)
    assert metric.colour_gradient(factor) == pytest.approx(eye, abs=1e-9)
    assert metric.scale == pytest.approx(np.linalg.norm(factor, axis=1))
    assert metric.log_volume() == pytest.approx(np.linalg.slogdet(factor)[1])


@pytest.mark.parametrize("correlation", [0.0, 0.5, 0.9])
def test_autocorrelation_time_of_an_autoregression(correlation):
    noise = np.random.default_rng(0).normal(size=(50_000, 3))
    noise[:, 1] = lfilter([1], [1, -correlation], noise[:, 1])
    truth = (1 + correlation) / (1 - correlation)
    assert worst_autocorrelation_time(noise) == pytest.approx(truth, rel=0.15)


def test_a_moving_average_whose_far_starts_explode():
    """Beyond |theta| = 1 the errors grow geometrically, and there are poor local modes."""
    y = torch.tensor(lfilter([1.0], [1, -0.95], np.random.default_rng(0).normal(0, 0.2, 100)))

    def model():
        phi, theta = pyro.sample("weights", dist.Normal(torch.zeros(2), 2.0).to_event(1))
        errors = [y[0]]
        for previous, current in zip(y[:-1], y[1:], strict=True):
            errors.append(current - phi * previous - theta * errors[-1])
        sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
        pyro.factor("y", dist.Normal(0.0, sigma).log_prob(torch.stack(errors)).sum())

    mcmc = run(Langevin(model), draws=200, warmup=1000, num_chains=40)
    assert draws_of(mcmc, "weights")[..., 1].mean(1).abs().max() < 0.3


def test_no_lone_chain_ends_in_the_neck_of_a_multilevel_model():
    """The data are far from the starts, so optimisers find the neck before chains find the bulk."""
    random, group = np.random.default_rng(0), torch.arange(30).repeat(5)
    age = torch.linspace(-14, 14, 5).repeat_interleave(30)
    lines = torch.tensor(random.normal([240, 6], [15, 0.6], (30, 2)))[group]
    y = lines[:, 0] + lines[:, 1] * age + torch.tensor(random.normal(0, 6, 150))

    def model():
        means = pyro.sample("means", dist.Normal(torch.zeros(2), 100.0).to_event(1))
        scales = [pyro.sample(f"scale {k}", dist.HalfCauchy(100.0)) for k in range(3)]
        with pyro.plate("groups", 30):
            a = pyro.sample("a", dist.Normal(means[0], scales[0]))
            b = pyro.sample("b", dist.Normal(means[1], scales[1]))
        pyro.sample("y", dist.Normal(a[group] + b[group] * age, scales[2]).to_event(1), obs=y)

    mcmc = run(Langevin(model), draws=100, warmup=1000, num_chains=32)
    assert draws_of(mcmc, "scale 1").median(1).values.min() > 0.3
    assert max(mcmc.diagnostics()["transitions per draw"].values()) <= 4


@pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")
def test_tuned_plain_langevin_shortens_its_step_for_a_stiff_tail():
    mcmc = run(PlainLangevin(lambda: pyro.sample("x", dist.Gamma(0.1, 1.0))), warmup=1000)
    assert_moments(draws_of(mcmc, "x"), 0.1, 0.1**0.5)


def test_a_mass_matrix_that_does_not_fit_is_adapted_again(monkeypatch):
    adopt, spoilt = schedule.adopt_estimate, []

    def adopt_a_poor_one_first(runner, chain, **options):
        if not spoilt:
            spoilt.append(unit_metric(np.r_[0.03, np.ones(5)]))
            fit = chain.warmup.fit._replace(metric=spoilt[0])
            chain = chain.noting(fit=fit._replace(positions=fit.positions * spoilt[0].scale))
        return adopt(runner, chain, **options)

    def model():
        pyro.sample("x", dist.Normal(torch.zeros(6), 1.0).to_event(1))

    monkeypatch.setattr(schedule, "adopt_estimate", adopt_a_poor_one_first)
    mcmc = run(Langevin(model), warmup=1000)
    assert_moments(draws_of(mcmc, "x")[..., 0], 0.0, 1.0)
    assert evaluations_per_draw(mcmc) < 20
