"""``ancestral_sample``."""

import math
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import ModelError, ancestral_sample
from tests.checks import assert_mean, assert_moments, assert_probability
from tests.running import Y, normal_mean


def test_poisson_of_a_lognormal_rate():
    def model():
        pyro.sample("n", dist.Poisson(pyro.sample("rate", dist.LogNormal(0.0, 1.0))))

    assert_mean(ancestral_sample(model, num_samples=100_000)["n"][None], 1.6487)


@pytest.mark.parametrize(
    "fn",
    [
        dist.Exponential(2.0),
        dist.Beta(2.0, 3.0),
        dist.Dirichlet(torch.tensor([1.0, 2.0, 3.0])),
        dist.Laplace(1.0, 2.0),
        dist.StudentT(10.0),
        dist.Binomial(10, 0.3),
        dist.Geometric(0.3),
        dist.MultivariateNormal(torch.zeros(2), torch.eye(2) + 1),
    ],
    ids=lambda fn: type(fn).__name__,
)
def test_rows_of_a_batch_are_independent_draws(fn):
    runs = []

    def model():
        runs.append(pyro.sample("x", fn))

    draws = ancestral_sample(model, num_samples=4000)["x"]
    assert len(runs) < 100
    assert_moments(draws[None], fn.mean, fn.stddev)


@pytest.mark.parametrize("count", [100, 2000])
def test_predictive_draws_of_a_model_that_does_not_broadcast(count):
    def model(x, y):
        slopes = pyro.sample("slopes", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        total = pyro.deterministic("total", (x @ slopes).sum())
        pyro.factor("ignored", total)
        pyro.sample("y", dist.Normal(slopes[0], 1.0), obs=y)

    prior = ancestral_sample(model, torch.ones(4, 2), y=Y, num_samples=count)
    assert set(prior) == {"slopes", "total", "y"} and prior["y"].shape == (count, 3)
    torch.testing.assert_close(prior["total"], 4 * prior["slopes"].sum(1))
    assert_moments(prior["y"][None], 0.0, math.sqrt(2))
    given = {"slopes": np.random.normal(5.0, 3.0, (count, 2))}
    posterior = ancestral_sample(model, torch.ones(4, 2), Y, given=given, return_sites=["y"])
    assert set(posterior) == {"y"}
    assert_moments((posterior["y"] - torch.tensor(given["slopes"][:, :1]))[None], 0.0, 1.0)


def test_sites_that_come_and_go_are_padded():
    def model():
        if n := int(pyro.sample("n", dist.Poisson(1.0))):
            pyro.sample("x", dist.Normal(torch.zeros(n), 1.0).to_event(1))

    draws = ancestral_sample(model, num_samples=300)
    assert torch.equal(draws["x"].isfinite().sum(1), draws["n"].long())


def test_a_coin_tossed_in_python_is_not_frozen():
    private = random.Random(0)

    def model():
        pyro.sample("x", dist.Normal(100.0 * (private.random() < 0.5), 1.0))

    assert_probability(ancestral_sample(model, num_samples=400)["x"][None] > 50, 0.5)


def test_a_plate_that_subsamples_gives_its_indices():
    def model():
        with pyro.plate("rows", 10, subsample_size=3) as rows:
            pyro.sample("x", dist.Normal(rows.float(), 1e-3))

    draws = ancestral_sample(model)
    assert torch.equal(draws["x"].round().long(), draws["rows"])
    assert len(draws["rows"].unique()) == 10


def test_an_improper_site_must_be_given():
    def model():
        pyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))

    with pytest.raises(ModelError, match="'x'.* improper"):
        ancestral_sample(model)
    assert ancestral_sample(model, given={"x": [1.0, 2.0]})["x"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"num_samples": 0}, "num_samples must be"),
        ({"given": {"nu": [0.0]}}, "given names 'nu'"),
        ({"given": {"mu": torch.zeros(2, 5)}}, "not grouped by chain"),
        ({"given": {"mu": 1.0}}, "equally many draws"),
        ({"return_sites": "why"}, "return_sites names 'why'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ancestral_sample(normal_mean, Y, **options)


COUNTS = torch.tensor([[1.0, 2.0, 1.0], [10.0, 25.0, 5.0]])
SHARES = torch.tensor([0.2, 0.5, 0.3])


@pytest.mark.parametrize(
    "fn, data, inflation",
    [
        (dist.Multinomial(probs=SHARES, validate_args=False), COUNTS, 1.0),
        (dist.Multinomial(40, SHARES), COUNTS, 1.0),
        (dist.DirichletMultinomial(4 * SHARES), COUNTS, (40 + 4) / (1 + 4)),
        (dist.DirichletMultinomial(4 * SHARES, COUNTS.sum(-1)), None, (40 + 4) / (1 + 4)),
    ],
)
def test_counts_keep_the_total_of_each_row(fn, data, inflation):
    def model():
        with pyro.plate("row", 2):
            pyro.sample("counts", fn, obs=data)

    counts = ancestral_sample(model, num_samples=4000)["counts"]
    assert (counts.sum(-1) == COUNTS.sum(-1)).all()
    assert_mean(counts[None, :, 1], 40 * SHARES)
    assert_mean((counts[None, :, 1] - 40 * SHARES) ** 2, inflation * 40 * SHARES * (1 - SHARES))
