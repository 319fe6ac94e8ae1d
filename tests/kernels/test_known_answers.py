"""Small inputs with exact answers, and planted faults that the same checks must catch."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints

from pyro_samplers import SIR, Langevin, MetropolisHastings, ModelError, PlainLangevin, to_arviz
from pyro_samplers.kernels.sampler import build_sampler
from pyro_samplers.proposals import Proposal, RandomWalk
from pyro_samplers.target import ModelTarget
from pyro_samplers.transitions import Metropolis, Resampling
from tests.checks import Biased, assert_posterior, assert_probability
from tests.running import (
    GRADIENT_FREE,
    NESTED_UNIFORMS,
    NORMAL_MEAN,
    Y,
    draws_of,
    each_driver,
    each_exact_kernel,
    each_gradient_free_kernel,
    each_kernel,
    nested_uniforms,
    normal_mean,
    run,
    standard_normal,
)

STANDARD = {"x": (0.0, 1.0)}
GAMMA = {"x": (1.5, math.sqrt(3) / 2)}


def gamma():
    pyro.sample("x", dist.Gamma(3.0, 2.0))


def numpy_likelihood(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.factor("y", torch.tensor(-0.5 * np.square(y.numpy() - mu.detach().numpy()).sum()))


class Multiplicative(Proposal):
    def sample(self, current):
        return {"x": current["x"] * torch.exp(0.5 * torch.randn(()))}

    def log_prob(self, proposed, current):
        return dist.LogNormal(current["x"].log(), 0.5).log_prob(proposed["x"])


@each_exact_kernel
def test_normal_mean(kernel_class):
    assert_posterior(run(kernel_class(normal_mean), Y, num_chains=4), NORMAL_MEAN)


def test_tuned_plain_langevin_is_within_five_percent():
    draws = draws_of(run(PlainLangevin(normal_mean), Y, draws=20_000), "mu")
    assert_probability(draws > 1.5, 0.5)
    assert draws.std() == pytest.approx(0.5, rel=0.05)


@each_gradient_free_kernel
def test_numpy_likelihood(kernel_class):
    kernel = kernel_class(numpy_likelihood, thinning=1)
    assert_posterior(run(kernel, Y, draws=400, warmup=40), NORMAL_MEAN)
    assert kernel.backend == "torch"


@pytest.mark.parametrize("kernel_class", [Langevin, PlainLangevin])
def test_langevin_says_that_the_gradient_is_missing(kernel_class):
    with pytest.raises(ModelError, match="gradient is missing.*MetropolisHastings and SIR"):
        run(kernel_class(numpy_likelihood), Y)


@each_driver
def test_unplated_data_have_a_pointwise_log_likelihood(driver):
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    mcmc = run(Langevin(model), Y, draws=20, driver=driver)
    expected = dist.Normal(draws_of(mcmc, "mu")[..., None], 1.0).log_prob(Y)
    found = to_arviz(mcmc)["log_likelihood"]["y"].values
    assert found.shape == (1, 20, 3)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@each_exact_kernel
@pytest.mark.parametrize("seed", range(3))
def test_support_that_depends_on_a_latent(kernel_class, seed):
    pyro.set_rng_seed(seed)
    mcmc = run(kernel_class(nested_uniforms), num_chains=2)
    assert_posterior(mcmc, NESTED_UNIFORMS)
    assert (draws_of(mcmc, "b") <= draws_of(mcmc, "a")).all()


@each_kernel
@each_driver
def test_unsorted_save_params_keep_their_names(kernel_class, driver):
    def model():
        pyro.sample("a", dist.Normal(-3.0, 1.0))
        pyro.sample("b", dist.Normal(3.0, 1.0))

    mcmc = run(kernel_class(model), draws=300, driver=driver, save_params=["b", "a"])
    assert_probability(draws_of(mcmc, "a") > -3, 0.5)
    assert_probability(draws_of(mcmc, "b") > 3, 0.5)


@pytest.mark.parametrize("kernel_class", [*GRADIENT_FREE, Langevin])
def test_python_branch_on_a_latent(kernel_class):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("wall", torch.tensor(0.0 if x > 0 else -8.0))

    kernel = kernel_class(model, thinning=1)
    x = draws_of(run(kernel, draws=500, warmup=40), "x")
    assert kernel.backend == "native"
    # Visits to the wrong side are too rare for a normal approximation, so pool them with a tail.
    tail = 2 * (1 - dist.Normal(0.0, 1.0).cdf(torch.tensor(1.5)).item())
    assert_probability((x < 0) | (x > 1.5), 1 - 0.99966 * (1 - tail))


def test_multiplicative_proposal():
    assert_posterior(run(MetropolisHastings(gamma, proposal=Multiplicative())), GAMMA)


def test_mala_acceptance_ratio(monkeypatch):
    kernel = Langevin(
        standard_normal, step_size=0.5, num_steps=1, adapt_step_size=False, backend="torch"
    )
    _, plan, transition = build_sampler(kernel, (), {})
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)  # √(2h) ξ = 1
    _, _, stats = transition.step(plan.density(torch.zeros(1, dtype=torch.float64)))
    assert math.log(stats.acceptance) == pytest.approx(-0.125, abs=1e-6)


def test_mala_is_exact_at_a_long_step():
    assert_posterior(run(mala(), draws=20_000, warmup=0), STANDARD)


@pytest.mark.parametrize("warmup", [0, 100])
def test_plain_langevin_follows_its_formula(warmup):
    mcmc = run(PlainLangevin(standard_normal, step_size=0.5), draws=20_000, warmup=warmup)
    assert_posterior(mcmc, {"x": (0.0, math.sqrt(4 / 3))})
    with pytest.raises(Biased):
        assert_posterior(mcmc, STANDARD)


@pytest.mark.parametrize("num_candidates", [1, 50])
def test_sir_is_exact_for_any_number_of_candidates(num_candidates):
    kernel = SIR(standard_normal, proposal=dist.Normal(0.0, 2.0), num_candidates=num_candidates)
    assert_posterior(run(kernel), STANDARD)


@each_exact_kernel
def test_improper_prior(kernel_class):
    def model(y):
        mu = pyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    assert_posterior(run(kernel_class(model), Y), {"mu": (2.0, 3**-0.5)})


def mala(model=standard_normal, **options):
    return Langevin(model, step_size=0.5, num_steps=1, adapt_step_size=False, **options)


def with_fault(kernel, faulty_class):
    """Swap the transition's class. Patching a method would meet code that is already compiled."""
    sound = kernel.transition
    kernel.transition = lambda plan: faulty_class(*sound(plan))
    return kernel


class TestPlantedFaults:
    def test_wrong_acceptance_ratio(self):
        class Tempered(Metropolis):
            def log_ratio(self, proposed, current):
                return 0.8 * super().log_ratio(proposed, current)

            def step(self, state):
                return self, *super().step(state)[1:]

        kernel = with_fault(MetropolisHastings(normal_mean, proposal=RandomWalk(1.0)), Tempered)
        with pytest.raises(Biased, match="sd of mu"):
            assert_posterior(run(kernel, Y, num_chains=4), NORMAL_MEAN)

    def test_langevin_that_accepts_everything(self, monkeypatch):
        monkeypatch.setattr("pyro_samplers.transitions.mala.acceptance_of", torch.ones_like)
        with pytest.raises(Biased, match="sd of x"):
            assert_posterior(run(mala(backend="torch"), draws=2500, warmup=0), STANDARD)

    def test_dropped_hastings_term(self):
        class Careless(Multiplicative):
            symmetric = True

        mcmc = run(MetropolisHastings(gamma, proposal=Careless()))
        assert_posterior(mcmc, {"x": (1.0, math.sqrt(2) / 2)})
        with pytest.raises(Biased):
            assert_posterior(mcmc, GAMMA)

    @each_exact_kernel
    def test_dropped_jacobian(self, kernel_class, monkeypatch):
        sound = ModelTarget.evaluate

        def evaluate(self, position):
            found = sound(self, position)
            return found._replace(log_density=found.log_density - found.log_jacobian)

        assert_posterior(run(kernel_class(gamma)), GAMMA)
        monkeypatch.setattr(ModelTarget, "evaluate", evaluate)
        with pytest.raises(Biased, match="mean of x"):
            assert_posterior(run(kernel_class(gamma)), GAMMA)

    def test_sir_without_dividing_by_the_proposal(self):
        class Undivided(Resampling):
            def log_weight(self, state):
                return state.log_density

        kernel = with_fault(SIR(standard_normal, proposal=dist.Normal(0.0, 2.0)), Undivided)
        mcmc = run(kernel)
        assert_posterior(mcmc, {"x": (0.0, math.sqrt(0.8))})
        with pytest.raises(Biased):
            assert_posterior(mcmc, STANDARD)
