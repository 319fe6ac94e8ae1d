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


def test_huge_binomial_logits_that_are_products_cancel_exactly():
    x = normals(200)

    def total(slope):
        with isolated():
            return dist.Binomial(3, logits=slope * x).log_prob(3.0 * (x > 0)).sum()

    native = compile_function(total, (torch.tensor(1.0),))
    assert float(native(torch.tensor(1.234e20))) == pytest.approx(0.0, abs=1e-9)


@pytest.fixture
def float64():
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(previous)


def one(huge):
    return torch.ones_like(huge)


#: Each family as a function of a huge number, some values, and the scores that it tends to.
LIMITS = {
    "zero-inflated": (
        lambda huge: dist.ZeroInflatedPoisson(2 * one(huge), gate_logits=-huge),
        [0.0, 3.0],
        lambda huge, y: dist.Poisson(2.0).log_prob(y),
    ),
    "multivariate t": (
        lambda huge: dist.MultivariateStudentT(huge, torch.zeros(2), torch.eye(2)),
        [[0.3, 2.0]],
        lambda huge, y: dist.Normal(0.0, 1.0).log_prob(y).sum(-1),
    ),
    "F": (
        lambda huge: dist.FisherSnedecor(2 * one(huge), huge),
        [0.3, 2.0],
        lambda huge, y: -y,
    ),
    "skew logistic": (
        lambda huge: dist.SkewLogistic(one(huge), 1 / huge, 1 / huge),
        [-50.0, 0.3],
        lambda huge, y: y - 1,
    ),
    "shifted categories": (
        lambda huge: dist.Categorical(logits=huge.expand(3)),
        [0, 2],
        lambda huge, y: torch.full((2,), -math.log(3)),
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_huge_parameters_reach_the_limit(name, float64):
    family, values, limit = LIMITS[name]
    y = torch.tensor(values)

    def score(huge):
        with isolated():
            return family(huge).log_prob(y)

    native = compile_function(score, (torch.tensor(2.0),))
    for huge in torch.tensor([3e17, 1e100]):
        for found in score(huge), native(huge):
            torch.testing.assert_close(found, limit(huge, y), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["zero-inflated", "skew logistic"])
def test_rewritten_scores_are_pyros_at_usual_parameters(name, float64):
    family, values, _ = LIMITS[name]
    assert_scores_as_torch(lambda x: family(x).log_prob(torch.tensor(values)), torch.tensor(0.7))


@pytest.mark.parametrize(
    "family",
    [
        lambda a: dist.Gamma(a, 2 * a),
        lambda a: dist.InverseGamma(a, a / 2),
        lambda a: dist.Beta(a, a),
        lambda a: dist.VonMises(0.5, a),
    ],
)
def test_rounding_raises_no_peak_where_a_huge_concentration_fits_exactly(family, float64):
    def score(concentration):
        with isolated():
            return family(concentration).log_prob(torch.tensor(0.5))

    concentrations = torch.logspace(6, 30, 200)
    at_most = score(concentrations[0]) + (concentrations / concentrations[0]).log() / 2 + 1e-4
    native = compile_function(score, (torch.ones(200),))
    assert (score(concentrations) < at_most).all() and (native(concentrations) < at_most).all()


@pytest.mark.parametrize(
    "family",
    [
        lambda a, y: dist.Gamma(a, a / y).log_prob(y),
        lambda a, y: dist.InverseGamma(a, a * y).log_prob(y),
        lambda a, y: dist.Beta(a * y, a - a * y).log_prob(y),
        lambda a, y: dist.Dirichlet(a * (rows := torch.stack([y, 1 - y], -1))).log_prob(rows),
    ],
)
def test_a_huge_concentration_does_not_magnify_the_rounding_of_float32_data(family):
    y = torch.linspace(0.05, 0.45, 100, dtype=torch.float32)

    def score(concentration):
        with isolated():
            return family(concentration, y)

    moderate, huge = torch.tensor([1e4, 1e12], dtype=torch.float32)
    native = compile_function(score, (moderate,))
    assert (native(huge) < native(moderate) + math.log(1e8) / 2 + 0.01).all()


def test_rounding_raises_no_peak_where_a_huge_concentration_holds_correlations_at_zero(float64):
    concentrations = torch.logspace(6, 30, 200)
    with isolated():
        scores = dist.LKJCholesky(3, concentrations).log_prob(torch.eye(3))
    assert (scores < scores[0] + 1.5 * (concentrations / 1e6).log() + 1e-4).all()


@pytest.mark.parametrize("batch", [(), (7,), (2, 1)])
def test_low_rank_normal(batch, float64):
    def score(factor):
        fn = dist.LowRankMultivariateNormal(normals(4), factor, normals(4, seed=1).exp())
        return fn.expand([2, 7]).log_prob(normals(7, 4, seed=2))

    assert_scores_as_torch(score, normals(*batch, 4, 2))


def test_a_vanishing_unique_variance_raises_no_peak(float64):
    factor, y = normals(4, 1), normals(50, 4, seed=1)

    def score(variances):
        with isolated():
            return dist.LowRankMultivariateNormal(torch.zeros(4), factor, variances).log_prob(y)

    variances = torch.tensor([1e-18, 1.0, 1.0, 1.0])
    dense = dist.MultivariateNormal(torch.zeros(4), factor @ factor.T + variances.diag())
    for found in score(variances), compile_function(score, (torch.ones(4),))(variances):
        torch.testing.assert_close(found, dense.log_prob(y))


@pytest.mark.parametrize("family", [dist.Binomial, torch.distributions.Binomial])
def test_a_continuous_total_count_has_its_gradient(family, float64):
    def score(n):
        with isolated():
            return family(n, logits=torch.tensor(0.3), validate_args=False).log_prob(3 * one(n))

    assert torch.autograd.gradcheck(score, torch.tensor(7.5, requires_grad=True))
    with isolated():
        n = torch.tensor(1e20, requires_grad=True)
        found = family(n, logits=(2 / n).log()).log_prob(torch.tensor(3.0))
    torch.testing.assert_close(found, dist.Poisson(2.0).log_prob(torch.tensor(3.0)))
