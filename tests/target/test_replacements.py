"""The cheaper or more exact scores of some distributions, against torch's own."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers.chains.evaluation import Evaluator
from pyro_samplers.compiler import compile_function
from pyro_samplers.target.model import ModelTarget
from pyro_samplers.target.program import isolated
from tests.compiler.agreement import assert_same, normals, with_gradients


def assert_scores_as_torch(score, parameter):
    function = with_gradients(score)
    with pyro.validation_enabled(False):
        expected = function(parameter)
    with isolated():
        assert_same(function(parameter), expected)
        native = compile_function(function, (torch.full_like(parameter, 0.5),))
    assert_same(native(parameter), expected)


@pytest.mark.parametrize("value", [normals(80) > 0, normals(80).sigmoid(), torch.tensor(1.0)])
@pytest.mark.parametrize("odd", [0.3, 0.0, 1.0, 1e-300, -1.0, math.inf, math.nan])
def test_bernoulli(value, odd):
    probs = normals(80, seed=1).sigmoid()
    probs[:8] = odd
    assert_scores_as_torch(lambda p: dist.Bernoulli(p).log_prob(value.double()), probs)


@pytest.mark.parametrize("name", ["probs", "logits"])
@pytest.mark.parametrize(
    "batch, expanded, values",
    [((), (), ()), ((), (70,), (70,)), ((70,), (70,), (70,)), ((3, 1), (2, 3, 9), (9,))],
)
@pytest.mark.parametrize("odd", [0.3, 0.0, math.nan])
def test_categorical(name, batch, expanded, values, odd):
    value, table = torch.randint(5, values), normals(*batch, 5).exp()
    table.view(-1)[2] = odd

    def score(table):
        return dist.Categorical(**{name: table}).expand(expanded).expand(expanded).log_prob(value)

    assert_scores_as_torch(score, table)


@pytest.mark.parametrize("bad", [-1, 3])
def test_a_category_out_of_range_is_refused(bad):
    with isolated(), pytest.raises(IndexError):
        dist.Categorical(torch.ones(3)).expand([2]).log_prob(torch.tensor([0, bad]))


def test_flags_are_still_turned_into_numbers():
    def model():
        logit = pyro.sample("logit", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Bernoulli(logits=logit), obs=torch.tensor(True))

    found = ModelTarget(model).evaluate(torch.zeros(1)).log_density
    assert float(found) == pytest.approx(math.log(0.5) - math.log(math.tau) / 2)


def test_observed_categories_need_no_table_of_rows_by_categories():
    rows, size = 2000, 300
    data = torch.randint(size, (rows,))

    def model():
        probs = pyro.sample("probs", dist.Dirichlet(torch.ones(size)))
        with pyro.plate("rows", rows):
            pyro.sample("y", dist.Categorical(probs), obs=data)

    native = compile_function(Evaluator(ModelTarget(model), True), (torch.zeros(size - 1),))
    assert native.elements < rows * size / 2


@pytest.mark.parametrize(
    "family",
    [
        lambda size: dist.NegativeBinomial(size, logits=(3 / size).log()),
        lambda size: dist.GammaPoisson(size, size / 3),
    ],
)
def test_overdispersed_counts_reach_the_poisson_limit(family):
    counts = torch.arange(9.0).double()[:, None]
    assert_scores_as_torch(lambda size: family(size).log_prob(counts), normals(7).exp())
    sizes = torch.logspace(7, 100, 94, dtype=torch.float64)
    with isolated():
        excess = family(sizes).log_prob(counts) - dist.Poisson(sizes[0] * 3e-7).log_prob(counts)
    first_order = ((counts - 3) ** 2 - counts) / (2 * sizes)
    assert (excess - first_order).abs().max() < 1e-7
    with isolated():
        rounded = family(sizes[:20].float() / 100).log_prob(counts.float())
    assert (rounded - dist.Poisson(3.0).log_prob(counts.float())).abs().max() < 1e-3


@pytest.mark.parametrize("family", [dist.Binomial, torch.distributions.Binomial])
def test_a_separated_binomial_row_does_not_swallow_the_others(family):
    successes = torch.arange(200.0) % 4

    def total(logits):
        with isolated():
            return family(3, logits=logits).log_prob(successes).sum()

    native = compile_function(total, (torch.ones(200),))
    huge, large = (torch.ones(200).index_fill(0, torch.tensor(3), x) for x in (1e30, 100.0))
    torch.testing.assert_close(native(huge), total(large))
