"""``Rejection``: its draws and its refusals."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import Rejection, RejectionError
from pyro_samplers.kernels import rejection
from pyro_samplers.proposals import Prior, RandomWalk
from tests.checks import Biased, assert_mean, assert_posterior, assert_probability
from tests.particles.conjugate import thinned_count
from tests.running import (
    MEAN_AND_RATE,
    NESTED_UNIFORMS,
    Y,
    draws_of,
    each_driver,
    mean_and_rate,
    nested_uniforms,
    run,
    standard_normal,
)

WIDE = dist.Normal(0.0, 2.0)  # N(0, 1) over this is at most 2


def test_draws_are_independent():
    mcmc = run(Rejection(mean_and_rate), Y)
    assert_posterior(mcmc, MEAN_AND_RATE)
    mu = draws_of(mcmc, "mu") - 1.5
    assert_mean(mu[:, 1:] * mu[:, :-1], 0.0, "autocovariance")
    assert len(mu.unique()) > 0.99 * mu.numel()


def test_supports_that_depend_on_latents():
    assert_posterior(run(Rejection(nested_uniforms)), NESTED_UNIFORMS)


def test_discrete_latents():
    assert_posterior(run(Rejection(thinned_count), draws=1000), {"n": (15.0, 3.0)})


@pytest.mark.parametrize("backend, draws", [("native", 4000), ("torch", 300)])
def test_an_exact_bound_accepts_one_try_in_m(backend, draws):
    kernel = Rejection(standard_normal, proposal=WIDE, log_bound=math.log(2), backend=backend)
    mcmc = run(kernel, draws=draws)
    assert_posterior(mcmc, {"x": (0.0, 1.0)})
    tries = torch.as_tensor(mcmc.diagnostics()["sample stats"]["chain 0"]["n_steps"])
    assert_probability(tries[None] == 1, 0.5)


def test_the_search_finds_the_bound():
    mcmc = run(Rejection(standard_normal, proposal=WIDE), draws=5)
    assert math.log(2) <= mcmc.diagnostics()["log bound"]["chain 0"] <= math.log(2) + 0.11


def test_a_bound_that_is_too_low_is_an_error(monkeypatch):
    kernel = Rejection(standard_normal, proposal=WIDE, log_bound=0.0)
    with pytest.raises(RejectionError, match="violated.* reaches 0.693"):
        run(kernel, draws=1)
    monkeypatch.setattr(Rejection, "check", lambda *given: None)
    monkeypatch.setattr(kernel, "transition", lambda plan: _clipping(kernel, plan))
    with pytest.raises(Biased):
        assert_posterior(run(kernel), {"x": (0.0, 1.0)})


def _clipping(kernel, plan):
    return Rejection.transition(kernel, plan)._replace(slack=torch.tensor(math.inf).double())


@each_driver
def test_a_violation_that_the_search_missed_is_an_error_too(driver, monkeypatch):
    monkeypatch.setattr(rejection, "_LOG_MARGIN", -0.01)
    check, calls = Rejection.check, []

    def after_the_search(self, transition):
        calls.append(transition)
        return check(self, transition) if len(calls) > 1 else None

    monkeypatch.setattr(Rejection, "check", after_the_search)
    with pytest.raises(RejectionError, match="violated"):
        run(Rejection(standard_normal, proposal=WIDE), draws=500, driver=driver)


def test_a_proposal_with_a_gap_is_an_error():
    with pytest.raises(RejectionError, match="no bound exists"):
        run(Rejection(standard_normal, proposal=dist.Uniform(-2.5, 2.5)))


@each_driver
def test_a_hopeless_rate_stops_at_the_budget(driver):
    def beyond_six():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("wall", torch.where(x > 6, 0.0, -math.inf))

    with pytest.raises(
        RejectionError, match="budget.*acceptance rate seen is 0, with 0 of 1000000"
    ):
        run(Rejection(beyond_six, proposal=Prior()), driver=driver)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"log_bound": 1.0}, "log_bound belongs to a proposal"),
        ({"log_bound": math.nan, "proposal": WIDE}, "log_bound must be a finite number"),
        ({"max_tries": 0}, "max_tries must be"),
        ({"proposal": RandomWalk()}, "needs an independent proposal"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Rejection(standard_normal, **options)
