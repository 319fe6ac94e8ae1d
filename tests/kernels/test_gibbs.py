"""The blocks of Gibbs."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import NUTS

from pyro_samplers import (
    SGLD,
    SIR,
    Gibbs,
    Langevin,
    MetropolisHastings,
    NotLogConcave,
    SamplingWarning,
    adaptive_rejection_sample,
    proposals,
)
from tests.checks import Biased, assert_mean, assert_moments, assert_posterior
from tests.running import MEAN_AND_RATE, Y, draws_of, mean_and_rate, nested_uniforms, run

REST = math.sqrt(1 - 0.9**2)


def correlated():
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    pyro.sample("b", dist.Normal(0.9 * a, REST))


def given(other, sites, slope=0.9):
    return dist.Normal(slope * sites[other], REST).sample()


def assert_correlated(mcmc):
    assert_posterior(mcmc, {"a": (0.0, 1.0), "b": (0.0, 1.0)})
    assert_mean(draws_of(mcmc, "a") * draws_of(mcmc, "b"), 0.9)


def test_both_conditionals():
    blocks = {"a": partial(given, "b"), "b": lambda sites: {"b": given("a", sites)}}
    mcmc = run(Gibbs(correlated, blocks=blocks, thinning=1, backend="native"), draws=20_000)
    assert_correlated(mcmc)
    a = draws_of(mcmc, "a")
    assert_mean(a[:, 1:] * a[:, :-1], 0.81)


def test_a_wrong_conditional_fails_the_same_check():
    with pytest.raises(Biased):
        assert_correlated(run(Gibbs(correlated, blocks={"a": partial(given, "b", slope=0.7)})))


def test_random_scan():
    blocks = [("a", partial(given, "b")), ("b", partial(given, "a"))]
    mcmc = run(Gibbs(correlated, blocks=blocks, scan="random", thinning=1), draws=20_000)
    assert_correlated(mcmc)
    assert_mean((draws_of(mcmc, "a").diff() != 0).double(), 0.5)


def test_a_conditional_in_numpy():
    np.random.seed(0)
    kernel = Gibbs(
        correlated,
        blocks={
            "a": lambda sites: np.random.normal(0.9 * float(sites["b"]), REST),
            "b": partial(given, "a"),
        },
        thinning=1,
    )
    assert_correlated(run(kernel, draws=1500, warmup=0))
    assert kernel.backend == "torch"


@pytest.mark.parametrize(
    "update",
    [
        Langevin,
        MetropolisHastings,
        partial(SIR, num_candidates=2),
        Langevin(correlated, num_steps=1),
        proposals.RandomWalk(0.5),
    ],
)
def test_a_kernel_for_each_block(update):
    assert_correlated(run(Gibbs(correlated, blocks={"a": update, "b": Langevin}, backend="native")))


def test_adaptive_rejection_as_a_block():
    blocks = {"rate": adaptive_rejection_sample, "mu": proposals.RandomWalk(1.0)}
    mcmc = run(Gibbs(mean_and_rate, blocks=blocks, thinning=1), Y, draws=400, warmup=20)
    assert_posterior(mcmc, MEAN_AND_RATE)


def test_nuts_sees_the_other_block_move():
    blocks = {"a": NUTS(correlated, max_tree_depth=3), "b": partial(given, "a")}
    mcmc = run(Gibbs(correlated, blocks=blocks, backend="native"))
    assert_moments(draws_of(mcmc, "a") - 0.9 * draws_of(mcmc, "b"), 0.0, REST)


def test_a_conditional_holds_the_values_of_sites_whose_support_it_moves():
    blocks = {"a": lambda sites: sites["b"] ** torch.rand(())}
    mcmc = run(Gibbs(nested_uniforms, blocks=blocks))
    assert_posterior(mcmc, {"a": (0.5, 12**-0.5), "b": (0.25, 7**0.5 / 12)})


def test_the_plan_is_printed():
    def model():
        correlated()
        pyro.sample("n", dist.Poisson(3.0))
        with pyro.plate("rows", 5):
            pyro.sample("z", dist.Bernoulli(0.5))

    assert Gibbs(model, blocks={"a": partial(given, "b")}).describe().splitlines() == [
        "fixed scan on the native back end",
        "'a': the given conditional",
        "'z': exact conditional, 5 in 1 independent group(s)",
        "'n': integer walk, 1 one at a time",
        "'b': Langevin",
    ]


def test_impossible_draws_warn():
    with pytest.warns(SamplingWarning, match="impossible"):
        run(Gibbs(mean_and_rate, blocks={"rate": lambda sites: torch.randn(())}), Y, draws=200)


def test_adaptive_rejection_refuses_by_name():
    def model():
        pyro.sample("x", dist.Cauchy(0.0, 1.0))

    with pytest.raises(NotLogConcave, match="'x'"):
        run(Gibbs(model, blocks={"x": adaptive_rejection_sample}), draws=50, warmup=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": {"c": Langevin}}, "names 'c'"),
        ({"blocks": {"a": 3}}, "'a' cannot be updated"),
        ({"blocks": {"a": SGLD}}, "'a' cannot be updated"),
        ({"blocks": ["a", "b"]}, "blocks must map"),
        ({"blocks": {"a": lambda sites: torch.zeros(2)}}, "conditional of 'a' proposes shape"),
        ({"scan": "sideways"}, "scan must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        run(Gibbs(correlated, **options))
