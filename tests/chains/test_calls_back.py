"""Models that need Python, from a kernel's point of view."""

import math
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import init_to_value
from scipy import integrate, stats

from pyro_samplers import Gibbs, Langevin, MetropolisHastings, scan
from pyro_samplers.chains import slowness
from pyro_samplers.chains.runner import Runner
from pyro_samplers.compiler.operators import RULES
from pyro_samplers.kernels.sampler import build_sampler
from pyro_samplers.target import ModelError
from pyro_samplers.warmup.modes.starts import Optimiser, continuous_block, unit_metric
from tests.checks import assert_moments
from tests.running import draws_of, each_driver, run

ZERO = torch.tensor(0.0)


class Simulator(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = torch.tensor(np.cosh(x.detach().numpy()))
        return torch.tensor(np.sinh(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


def checked(x):
    assert not torch.equal(x, x.new_tensor(0.123))
    pyro.util.warn_if_nan(x)
    return -(x - 1).square()


FACTORS = {
    "branch": lambda x: -2 * x if x > 0 else -x * x,
    "checks": checked,
    "operator": lambda x: -torch.stack([x, x * 0, 2 * x + 1]).median(),
    "simulator": lambda x: -((Simulator.apply(x) - 1) ** 2),
    "float": lambda x: torch.tensor(-math.cosh(x - 1)),
}


def model_of(factor):
    return lambda: pyro.factor("factor", factor(pyro.sample("x", dist.Normal(0.0, 1.0))))


def moments(density, low, high):
    grid = np.linspace(low, high, 2001)
    weights = np.array([density(x) for x in grid])
    mean, square = (
        integrate.simpson(weights * grid**k) / integrate.simpson(weights) for k in (1, 2)
    )
    return mean, math.sqrt(square - mean**2)


def answer(factor):
    return moments(lambda x: math.exp(factor(torch.tensor(x)) - x * x / 2), -6, 6)


@pytest.mark.filterwarnings("ignore::pyro_samplers.chains.slowness.SlowModelWarning")
@each_driver
@pytest.mark.parametrize("name", FACTORS)
def test_the_draws_are_right(name, driver):
    kernel = (MetropolisHastings if name == "float" else Langevin)(model_of(FACTORS[name]))
    mcmc = run(kernel, draws=600, warmup=150, driver=driver)
    assert_moments(draws_of(mcmc, "x"), *answer(FACTORS[name]))
    assert kernel.backend == ("torch" if name == "float" else "native")
    assert "test_calls_back.py, line" in kernel.backend_reason
    assert ("native loops" in kernel.backend_reason) == (name == "float")


def test_a_seed_repeats_a_run_on_threads():
    def draws(threads):
        pyro.set_rng_seed(1)
        kernel = Langevin(model_of(FACTORS["branch"]))
        return draws_of(run(kernel, draws=300, num_chains=4, num_threads=threads), "x")

    assert torch.equal(draws(4), draws(1))


def test_a_branch_on_a_discrete_site():
    def model():
        k = pyro.sample("k", dist.Categorical(torch.ones(3)))
        pyro.sample("x", dist.Normal([-1.0, 0.0, 1.0][k], 1.0))

    assert_moments(draws_of(run(Gibbs(model, backend="native")), "x"), 0.0, math.sqrt(5 / 3))


@pytest.mark.parametrize(
    "total",
    [
        lambda x: sum(z if z > 0 else -z for z in x),
        lambda x: scan(lambda total, z: (total + (z if z > 0 else -z),) * 2, x[0] * 0, x)[0],
    ],
    ids=["unrolled", "scan"],
)
def test_a_model_with_too_many_paths_is_left_to_torch(total):
    def model():
        x = pyro.sample("x", dist.Normal(torch.zeros(12), 1.0).to_event(1))
        pyro.factor("factor", total(x.mul(9).sin()))

    with pytest.raises(ModelError, match="test_calls_back.py.*too many paths"):
        run(Langevin(model, backend="native"))


@each_driver
def test_an_assertion_that_fails_in_the_posterior_comes_through(driver):
    def factor(x):
        assert x < 2.5, "too large"
        return 0 * x

    with pytest.raises(AssertionError, match="too large"):
        run(Langevin(model_of(factor)), driver=driver)


def test_an_assertion_that_fails_only_far_out_does_not_end_the_search_for_modes():
    def factor(x):
        assert x.abs() < 1, "far out"
        return -50 * x * x

    kernel = MetropolisHastings(model_of(factor), init_strategy=init_to_value(values={"x": ZERO}))
    compiled = build_sampler(kernel, (), {}).plan.compiled
    block, metric = continuous_block(compiled.target), unit_metric(np.ones(1))
    optimiser = Optimiser(Runner(compiled), compiled.with_gradient, block, metric)
    assert np.isfinite(optimiser.log_densities(np.array([[0.5], [3.0]]))).tolist() == [True, False]


def test_a_later_path_is_held_to_torch(monkeypatch):
    monkeypatch.setitem(RULES, "sin", RULES["cos"])
    model = model_of(lambda x: 3 * x.sin() if x > 2.2 else 0.125 * x)
    with pytest.raises(ModelError, match="native code gave"):
        run(MetropolisHastings(model, backend="native"), initial_params={"x": ZERO})


@pytest.mark.parametrize(
    "name, remedy", [("float", "torch.exp"), ("simulator", "torch's operators"), ("checks", None)]
)
def test_what_is_slow_says_so_once(monkeypatch, name, remedy):
    monkeypatch.setattr(slowness, "SLOW_SECONDS", 0.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(MetropolisHastings(model_of(FACTORS[name]), thinning=1), draws=20, warmup=0)
    found = [str(x.message) for x in caught if x.category is slowness.SlowModelWarning]
    assert len(found) == bool(remedy)
    for message in found:
        assert "test_calls_back.py, line" in message and "ms each" in message and remedy in message


def test_a_censored_gamma_likelihood_with_a_latent_shape():
    def model():
        shape = pyro.sample("shape", dist.Exponential(0.5))
        fn = dist.Gamma(shape, 1.0)
        pyro.sample("seen", fn, obs=torch.tensor(1.5))
        pyro.factor("censored", (-fn.cdf(torch.tensor([2.0, 3.0]))).log1p().sum())

    def density(a):
        return math.exp(-a / 2) * stats.gamma.pdf(1.5, a) * stats.gamma.sf([2, 3], a).prod()

    mcmc = run(Langevin(model, backend="native"), draws=2000)
    assert_moments(draws_of(mcmc, "shape"), *moments(density, 1e-3, 15))
