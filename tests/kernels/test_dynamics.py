"""Models of differential equations, and the ways in which they meet autograd."""

import math
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.integrate import odeint

from pyro_samplers import Langevin, MetropolisHastings, ModelError
from tests.checks import assert_moments
from tests.running import draws_of, each_driver, run

TIMES, COUNTS = torch.arange(4.0), torch.tensor([21.0, 11.0, 8.0, 3.0])


def decay(solve):
    def model(data):
        pyro.sample("spare", dist.Normal(0.0, 1.0))
        rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
        with pyro.plate("day", len(TIMES)):
            pyro.sample("counts", dist.Poisson(solve(rate)), obs=data["counts"])

    return model


def by_scipy(rate):
    return torch.tensor(odeint(lambda u, t, k: -k * u, 20.0, TIMES, (float(rate),))[:, 0]).float()


def by_matrix(rate):
    flows = rate * torch.tensor([[-1.0, 1.0], [0.0, 0.0]])
    return 20 * torch.linalg.matrix_exp(TIMES[:, None, None] * flows)[:, 0, 0]


def posterior_moments(limit=5.0):
    rates = np.linspace(0, limit, 20_001)[1:]
    logs = -np.outer(rates, TIMES.numpy())
    weights = rates * np.exp(logs @ COUNTS.numpy() - 20 * np.exp(logs).sum(1) - 2 * rates)
    mean = np.average(rates, weights=weights)
    return mean, math.sqrt(np.average((rates - mean) ** 2, weights=weights))


def test_langevin_names_the_site_that_leaves_torch():
    with pytest.raises(ModelError, match="Follow 'rate' through"):
        run(Langevin(decay(by_scipy)), {"counts": COUNTS})


def test_trying_the_gradient_makes_torch_warn_of_nothing():
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            MetropolisHastings(decay(by_scipy)).setup(0, {"counts": COUNTS})
    finally:
        torch.set_warn_always(False)


@pytest.mark.parametrize("failure", [math.nan, -1.0])
def test_a_failed_solution_has_zero_density(failure):
    def solve(rate):
        return torch.where(rate < 0.5, 20 * (-rate * TIMES).exp(), failure)

    mcmc = run(MetropolisHastings(decay(solve)), {"counts": COUNTS})
    assert_moments(draws_of(mcmc, "rate"), *posterior_moments(limit=0.5))


def test_a_solver_may_raise_at_most_starts():
    def solve(rate):
        if rate > 0.2:
            raise ArithmeticError("too stiff")
        return by_scipy(rate)

    for _ in range(5):
        kernel = MetropolisHastings(decay(solve))
        assert draws_of(run(kernel, {"counts": COUNTS}, draws=10, warmup=0), "rate").max() <= 0.2


@each_driver
def test_langevin_in_inference_mode(driver):
    with torch.inference_mode():
        mcmc = run(Langevin(decay(by_matrix)), {"counts": COUNTS.clone()}, driver=driver)
    assert_moments(draws_of(mcmc, "rate"), *posterior_moments())


def test_inference_mode_changes_no_draw_on_the_torch_back_end():
    def draws():
        pyro.set_rng_seed(0)
        kernel = Langevin(decay(by_matrix), backend="torch")
        return draws_of(run(kernel, {"counts": COUNTS.clone()}, draws=10, warmup=0), "rate")

    expected = draws()
    assert expected.std() > 0 and torch.inference_mode()(draws)().equal(expected)
