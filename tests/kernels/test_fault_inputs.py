"""Whole runs of models that are easy to get silently wrong, under default settings."""

import itertools
import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import Langevin, MetropolisHastings
from tests.checks import assert_mean, assert_posterior, assert_probability
from tests.running import draws_of, each_driver, run

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def enumerated(model, name, values):
    """The posterior probability of each value, by Pyro's own trace."""
    traces = [pyro.poutine.trace(pyro.condition(model, {name: x})).get_trace() for x in values]
    return torch.stack([trace.log_prob_sum() for trace in traces]).softmax(0)


def run_natively(kernel_class, model, **options):
    return run(kernel_class(model, backend="native"), **options)


def dose():
    k = pyro.sample("k", dist.Categorical(torch.ones(4)))
    is_high = torch.tensor([0.1, 0.3, 0.7, 0.9])[k] >= 0.7
    pyro.sample("y", dist.Normal(torch.where(is_high, 2.0, 0.0), 1.0), obs=torch.tensor(2.0))


def change_point():
    k = pyro.sample("k", dist.Categorical(torch.ones(100)))
    mean = torch.where(torch.arange(100) / 10 < k / 10, 0.0, 2.0)
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=2.0 * (torch.arange(100) >= 42))


@each_driver
@each_dtype
@pytest.mark.parametrize(("model", "size", "value"), [(dose, 4, 2), (change_point, 100, 42)])
def test_a_threshold_on_a_grid(model, size, value, dtype, driver):
    torch.set_default_dtype(dtype)
    mcmc = run_natively(MetropolisHastings, model, driver=driver, draws=2000)
    expected = enumerated(model, "k", torch.arange(size))[value]
    assert_probability(draws_of(mcmc, "k") == value, expected)


@each_dtype
@pytest.mark.parametrize("total", [torch.dot, lambda z, w: (z * w).sum()], ids=["dot", "sum"])
def test_a_budget_that_weights_can_meet_exactly(total, dtype):
    torch.set_default_dtype(dtype)
    weights = torch.tensor([0.1, 0.7, 0.2, 0.3, 0.6, 0.1, 0.4, 0.9, 0.3])

    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5).expand([9]).to_event(1))
        pyro.factor("spent", torch.where(total(z, weights) == 1.7, 3.0, 0.0))

    subsets = [torch.tensor(z) for z in itertools.product([0.0, 1.0], repeat=9)]
    expected = enumerated(model, "z", subsets) @ torch.stack(subsets)
    assert_mean(draws_of(run_natively(MetropolisHastings, model), "z"), expected)


@each_dtype
def test_the_largest_of_some_utilities_equals_their_maximum(dtype):
    torch.set_default_dtype(dtype)

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([8]).to_event(1))
        utility = x * pyro.sample("scale", dist.LogNormal(0.0, 0.3))
        pyro.factor("chosen", (utility - utility.max() >= 0)[0] * math.log(7))

    assert_probability(draws_of(run_natively(Langevin, model), "x").argmax(-1) == 0, 0.5)


RARE_EVENTS = {
    "Categorical": lambda p: (dist.Categorical(torch.stack([p, 1 - p])), 0),
    "NegativeBinomial": lambda p: (dist.NegativeBinomial(3.0, p), 1.0),
    "zero inflation": lambda p: (dist.ZeroInflatedPoisson(torch.tensor(100.0), gate=p), 0.0),
}


@pytest.mark.parametrize("name", RARE_EVENTS)
def test_an_event_too_rare_for_float32s_clamp(name):
    torch.set_default_dtype(torch.float32)

    def model():
        fn, seen = RARE_EVENTS[name](pyro.sample("p", dist.Exponential(1e9)))
        pyro.sample("y", fn, obs=torch.tensor(seen))

    assert_posterior(run_natively(Langevin, model), {"p": (2e-9, math.sqrt(2) * 1e-9)})


@each_driver
def test_a_missing_covariate_in_a_masked_row_of_a_design_matrix(driver):
    design = torch.tensor([[1.0], [math.nan], [2.0]])

    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0).expand([1]).to_event(1))
        with pyro.plate("rows", 3), pyro.poutine.mask(mask=~design[:, 0].isnan()):
            pyro.sample("y", dist.Normal(design @ slope, 1.0), obs=torch.tensor([1.0, 0.0, 2.0]))

    assert_posterior(run_natively(Langevin, model, driver=driver), {"slope": (5 / 6, 6**-0.5)})


def test_the_order_of_two_times_that_float32_cannot_tell_apart():
    torch.set_default_dtype(torch.float32)

    def model():
        times = pyro.sample("times", dist.Normal(2.0**30, 1.0).expand([2]).to_event(1))
        pyro.sample("wait", dist.Exponential(1e-6), obs=times[1] - times[0])

    waits = draws_of(run_natively(Langevin, model), "times").diff()
    assert_mean(waits, 2 / math.sqrt(math.pi))
