"""What the arguments of NUTS mean, and the energy that it and Langevin record."""

import inspect
import math

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from matplotlib import pyplot

from pyro_samplers import (
    NUTS,
    Gibbs,
    Langevin,
    MetropolisHastings,
    SamplingWarning,
    Tempered,
    to_arviz,
)
from tests.checks import assert_mean, assert_moments, assert_posterior, assert_probability
from tests.running import MEAN_AND_RATE, Y, draws_of, each_driver, mean_and_rate, run

FIXED = {"adapt_step_size": False, "adapt_mass_matrix": False, "thinning": 1}


def normal(size=10):
    pyro.sample("x", dist.Normal(torch.zeros(size), 1.0).to_event(1))


def ridge():
    x = pyro.sample("x", dist.Normal(0.0, 10.0))
    pyro.sample("y", dist.Normal(x / 10, 0.05))


def stats_of(mcmc):
    return mcmc.diagnostics()["sample stats"]["chain 0"]


def test_the_arguments_are_in_pyros_order():
    theirs = list(inspect.signature(pyro.infer.NUTS).parameters)
    assert list(inspect.signature(NUTS).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"use_multinomial_sampling": False},
        {"full_mass": [("mu", "rate")], "max_plate_nesting": 1},
        {"jit_compile": True, "jit_options": {"optimize": False}, "ignore_jit_warnings": True},
        {"adapt_mass_matrix": False, "step_size": 1e-4},
        {"max_tree_depth": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_keep_the_posterior(options):
    assert_posterior(run(NUTS(mean_and_rate, **options), Y), MEAN_AND_RATE)


@pytest.mark.parametrize("name", ["step_size", "max_tree_depth", "target_accept_prob"])
def test_a_bad_value_is_named(name):
    with pytest.raises(ValueError, match=name):
        NUTS(normal, **{name: 0})


def test_the_step_size_is_the_leapfrog_step():
    """A tree of one step moves by ε ξ, to first order, and is nearly always taken."""
    with pytest.warns(SamplingWarning):
        mcmc = run(NUTS(normal, step_size=0.01, max_tree_depth=1, **FIXED), draws=500)
    assert_moments(draws_of(mcmc, "x").diff(dim=1), 0.0, 0.01)
    assert (stats_of(mcmc)["step_size"] == 0.01).all()


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
def test_a_tree_stops_at_the_greatest_depth():
    stats = stats_of(run(NUTS(normal, step_size=0.01, max_tree_depth=4, **FIXED), draws=100))
    assert (stats["tree_depth"] == 4).all() and (stats["n_steps"] == 15).all()


def test_a_trajectory_that_comes_full_circle_stops():
    """At this step 7 steps are just under half an orbit, and 15 just over a whole one."""
    stats = stats_of(run(NUTS(normal, step_size=0.43, **FIXED), 100, draws=1000))
    assert stats["tree_depth"].max() <= 4


def test_too_long_a_step_diverges():
    with pytest.warns(SamplingWarning, match="100.0% of transitions diverged"):
        run(NUTS(normal, step_size=50.0, **FIXED), draws=100)


def test_warm_up_aims_at_the_target():
    def rate(target):
        mcmc = run(NUTS(normal, target_accept_prob=target), warmup=4000, draws=1000)
        return mcmc.diagnostics()["acceptance rate"]["chain 0"]

    assert 0.5 < rate(0.6) < 0.7 < rate(0.8) < 0.9 < rate(0.97)


def test_only_a_full_mass_matrix_undoes_a_correlation():
    def steps(**options):
        mcmc = run(NUTS(ridge, **options))
        assert_posterior(mcmc, {"x": (0.0, 10.0), "y": (0.0, math.hypot(1, 0.05))})
        return stats_of(mcmc)["n_steps"].mean()

    assert 4 * steps() < steps(full_mass=False) < steps(adapt_mass_matrix=False) / 2


def test_jumps_in_the_density_do_not_shrink_the_step_to_nothing():
    def model():
        x = pyro.sample("x", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        pyro.factor("jump", torch.where(x > 0, 2.0, 0.0).sum())

    mcmc = run(NUTS(model))
    assert_probability(draws_of(mcmc, "x")[..., 0] > 0, 1 / (1 + math.exp(-2)))
    assert stats_of(mcmc)["tree_depth"].mean() < 7


def test_under_tempering():
    def model():
        modes = dist.Normal(torch.tensor([-10.0, 10.0]), 0.5)
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.3, 0.7])), modes))

    assert_probability(draws_of(run(Tempered(NUTS(model))), "x") > 0, 0.7)


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
def test_pyros_nuts_as_a_block_is_ours_with_its_settings():
    block = pyro.infer.NUTS(mean_and_rate, step_size=1e-3, adapt_step_size=False, max_tree_depth=2)
    kernel = Gibbs(mean_and_rate, blocks={"mu": block}, thinning=1)
    mcmc = run(kernel, Y, draws=100)
    assert kernel.backend == "native" and "'mu': NUTS" in kernel.describe(Y)
    assert stats_of(mcmc)["tree_depth"].max() == 2
    assert draws_of(mcmc, "mu").diff().abs().max() < 0.02


@each_driver
@pytest.mark.parametrize("kernel_class", [Langevin, NUTS])
def test_the_energy_is_that_of_the_last_transition(kernel_class, driver):
    mcmc = run(kernel_class(normal, thinning=3), draws=2000, driver=driver)
    stats = stats_of(mcmc)
    kinetic = stats["energy"] + stats["lp"]  # half a chi-squared with 10 degrees of freedom
    assert kinetic.min() > 0
    assert_moments(kinetic[None], 5.0, math.sqrt(5))
    assert ("tree_depth" in stats) == (kernel_class is NUTS)


@pytest.mark.parametrize("kernel_class", [Langevin, NUTS])
def test_arviz_reads_the_energy(kernel_class):
    data = to_arviz(run(kernel_class(normal), draws=1000, num_chains=2))
    bfmi = az.bfmi(data)
    assert (np.asarray(bfmi if isinstance(bfmi, np.ndarray) else bfmi["energy"]) > 0.5).all()
    az.plot_energy(data)
    pyplot.close("all")


def test_a_later_block_without_an_energy_keeps_the_earlier_one():
    blocks = {"mu": NUTS, "rate": MetropolisHastings}
    stats = stats_of(run(Gibbs(mean_and_rate, blocks=blocks, thinning=2), Y))
    assert_mean((stats["energy"] + stats["lp"])[None], 0.5)


def test_a_kernel_without_a_momentum_has_no_energy():
    assert "energy" not in stats_of(run(MetropolisHastings(normal), 1))


def test_no_step_size_means_the_default_as_in_pyro():
    assert NUTS(normal, step_size=None).step_size == NUTS(normal).step_size
