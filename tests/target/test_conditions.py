"""Supports and parameter ranges are honoured, a user's own included."""

import inspect
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.ops import integrator
from torch import tensor

from pyro_samplers import Langevin, MetropolisHastings, ModelError
from pyro_samplers.target import ModelTarget
from pyro_samplers.target.constraints.membership import IMPLIED
from tests.checks import assert_mean, assert_moments
from tests.running import draws_of, each_driver, run
from tests.target.models import Y, log_density, observing

HALF_NORMAL = math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi)


class Under(constraints.Constraint):
    def __init__(self, top):
        self.top = top

    def check(self, value):
        return value < self.top


class SumsUnder(Under):
    event_dim = 1

    def check(self, value):
        return value.sum(-1) < self.top


class Narrowed(constraints.interval):
    def check(self, value):
        return super().check(value) & (2 * value < self.upper_bound)


class Flat(dist.TorchDistribution):
    arg_constraints = {}
    support = None

    def __init__(self, support, height=0.0, event_shape=()):
        self.support, self.height = support, height
        super().__init__(torch.Size(), torch.Size(event_shape))

    def log_prob(self, value):
        return self.height + torch.zeros(value.shape[: value.dim() - len(self.event_shape)])


class WithShare(dist.Normal):
    arg_constraints = {"share": Under(1.0)}

    @property
    def share(self):
        return self.loc


@each_driver
def test_an_observation_bounds_a_latent_through_a_users_check(driver):
    def model():
        top = pyro.sample("top", dist.Gamma(2.0, 1.0))
        pyro.sample("y", Flat(Under(top), -top.log()), obs=tensor(6.0))

    mcmc = run(Langevin(model, backend="native"), driver=driver, draws=2000)
    assert_moments(draws_of(mcmc, "top"), 7.0, 1.0)


def in_parts(join, x):
    return Flat(join([constraints.real, Under(x), constraints.greater_than(x - 2)], -1), 0.0, [3])


def doubled(base):
    return dist.TransformedDistribution(base, dist.transforms.AffineTransform(0.0, 2.0))


class WithMatrix(Flat):
    arg_constraints = {"matrix": constraints.positive_definite}

    def __init__(self, matrix):
        self.matrix = matrix
        super().__init__(constraints.real)


def ordinal(x):
    return dist.OrderedLogistic(Y, torch.stack([0 * x, x, x + 1]))


@pytest.mark.parametrize(
    "make, data, inside, outside",
    [
        (lambda x: Flat(Under(x)), Y, 3.1, 2.9),
        (lambda x: Flat(SumsUnder(x), 0.0, [3]), Y.expand(2, 3), 6.1, 5.9),
        (lambda x: Flat(constraints.independent(Under(x), 1), 0.0, [3]), Y, 3.1, 2.9),
        (lambda x: Flat(Narrowed(0.0, x)), Y, 6.1, 5.9),
        (lambda x: in_parts(constraints.cat, x), Y, 2.1, 1.9),
        (lambda x: in_parts(constraints.stack, x), Y, 4.9, 5.1),
        (lambda x: Flat(constraints.less_than(x.round())), Y, 4.0, 3.0),
        (lambda x: dist.ZeroInflatedDistribution(dist.Weibull(x, 1.0), gate=Y / 9), Y, 0.5, -0.5),
        (lambda x: WithShare(x, 1.0), Y, 0.9, 1.1),
        (lambda x: dist.Weibull(x, 1.0), Y, 0.5, -0.5),
        (lambda x: dist.Chi2(x), Y, 0.5, -0.5),
        (lambda x: dist.Gumbel(0.0, x), Y, 0.5, -0.5),
        (lambda x: dist.Poisson(torch.where(x > 9, -1.0, 1.0)), tensor(0.0), 0.0, 10.0),
        (lambda x: doubled(Flat(Narrowed(0.0, x))), Y, 3.1, 2.9),
        (lambda x: WithMatrix(torch.eye(2) + x * (1 - torch.eye(2))), Y, 0.9, 1.1),
        (ordinal, tensor([0, 3, 3]), 0.5, -0.5),
    ],
)
def test_impossible_points_have_zero_density(make, data, inside, outside):
    model = observing(make, data)
    assert math.isfinite(log_density(model, inside))
    assert log_density(model, outside) == -math.inf


@pytest.mark.parametrize("log_prob", IMPLIED, ids=lambda f: f.__qualname__)
def test_the_ranges_that_are_not_tested_are_implied(log_prob):
    family = getattr(torch.distributions, log_prob.__qualname__.partition(".")[0])
    grid = torch.arange(1, 41) / 4
    names = list(inspect.signature(family).parameters)[:-1]
    for name in IMPLIED[log_prob]:
        parameters = dict.fromkeys(names, 2.0) | {
            name: (2 + grid if name == "low" else -grid)[:, None]
        }
        with pyro.validation_enabled(False):
            assert not family(**parameters).log_prob(grid).isfinite().any()


class Even(constraints.Constraint):
    is_discrete = True

    def check(self, value):
        return (value >= 0) & (value % 2 == 0)


class EvenCount(type(constraints.nonnegative_integer)):
    def check(self, value):
        return super().check(value) & (value % 2 == 0)


@pytest.mark.parametrize("even", [Even(), EvenCount(0)], ids=["own", "subclass"])
def test_a_count_keeps_to_a_users_check(even):
    class EvenPoisson(dist.Poisson):
        support = even

    kernel = Langevin(lambda: pyro.sample("k", EvenPoisson(2.0)), backend="native")
    draws = draws_of(run(kernel), "k")
    assert not (draws % 2).any()
    assert_mean(draws, 2 * math.tanh(2))


def test_the_model_never_sees_a_value_that_a_users_check_refuses():
    class Ends(Even):
        def check(self, value):
            return (value == 0) | (value == 2)

    class Choice(dist.Categorical):
        support = Ends()

    kernel = Langevin(lambda: pyro.sample("k", Choice(Y)), backend="native")
    assert_mean(draws_of(run(kernel), "k"), 1.5)


@pytest.mark.parametrize("fn", [Flat(Narrowed(0.0, 2.0)), doubled(Flat(Narrowed(0.0, 1.0)))])
def test_a_continuous_latent_keeps_to_a_users_check(fn):
    def model():
        pyro.sample("x", fn)

    assert_moments(draws_of(run(Langevin(model, backend="native")), "x"), 0.5, 12**-0.5)


def test_data_that_only_some_discrete_values_allow_are_not_refused():
    def model():
        hidden = pyro.sample("hidden", dist.Poisson(20.0))
        pyro.sample("rest", dist.Poisson(1.0), obs=2 - hidden)

    assert math.isfinite(log_density(model, 1.0)) and log_density(model, 3.0) == -math.inf


def test_cutpoints_with_plain_priors_start_and_stay_in_order():
    predictor = torch.randn(100)
    data = dist.OrderedLogistic(predictor, torch.linspace(-2, 2, 8)).sample()

    def model():
        cutpoints = pyro.sample("cutpoints", dist.Normal(0.0, 3.0).expand([8]).to_event(1))
        pyro.sample("y", dist.OrderedLogistic(predictor, cutpoints), obs=data)

    assert (draws_of(run(Langevin(model), draws=500), "cutpoints").diff() > 0).all()


def test_masked_rows_may_have_any_parameters():
    model = observing(lambda x: dist.Weibull(x.exp() * (Y - 1.5), 1.0).mask(Y > 1), Y)
    assert math.isfinite(log_density(model, 0.0))


SKEW = tensor([[1.0, 0.9], [0.0, 1.0]])


@pytest.mark.parametrize(
    "make, data, message",
    [
        (lambda x: dist.MultivariateNormal(x * Y[:2], SKEW), Y[:2], "'covariance_matrix'.*'y'"),
        (lambda x: dist.MultivariateNormal(Y[:2], x.exp() * SKEW), Y[:2], "'y'.*Symmetric"),
        (lambda x: dist.MultivariateNormal(x * Y[:2], scale_tril=SKEW), Y[:2], "'scale_tril'.*'y'"),
        (lambda x: dist.LKJCholesky(2, x.exp()), SKEW.T, "'y'.*CorrCholesky"),
        (lambda x: dist.Wishart(3 + x.exp(), torch.eye(2)), 2 - torch.eye(2), "'y'.*Definite"),
        (lambda x: dist.Multinomial(4, logits=x * Y), Y, "'y'.*total_count=4"),
        (lambda x: dist.OneHotCategorical(logits=x * Y), torch.ones(3), "'y'.*OneHot"),
        (lambda x: dist.Binomial(2, logits=x), Y, "'y' have 1 value"),
        (lambda x: dist.Weibull(-x.exp(), 1.0), Y, "'scale' of Weibull at site 'y'"),
        (lambda x: Flat(Under(2.5), x), Y, "'y' have 1 value.*Under"),
    ],
)
def test_what_is_never_valid_is_refused_by_name(make, data, message):
    with pytest.raises(ModelError, match=message):
        run(Langevin(observing(make, data)))


def test_a_multinomial_needs_no_total_count():
    free, told = (observing(lambda x, n=n: dist.Multinomial(n, logits=x * Y), Y) for n in (1, 6))
    assert log_density(free, 0.3) == log_density(told, 0.3)


@pytest.mark.parametrize(
    "make, seen",
    [
        (lambda p: dist.Binomial(1e9, p), 5.0),
        (lambda p: dist.NegativeBinomial(1e9, p), 5.0),
        (lambda p: dist.ZeroInflatedNegativeBinomial(1e9, probs=p, gate=tensor(0.5)), 5.0),
    ],
)
def test_a_tiny_probability_in_float32(make, seen):
    def model():
        pyro.sample("y", make(pyro.sample("p", dist.Beta(1.0, 1.0))), obs=tensor(seen))

    assert_moments(draws_of(run(Langevin(model)), "p") * 1e9, 6.0, math.sqrt(6))


def test_float32_has_the_gradient_of_a_large_total_count():
    target = ModelTarget(observing(lambda x: dist.Binomial(1e9, logits=x - 20), tensor(5.0)))
    position = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(target.evaluate(position).log_density, position)
    assert float(gradient) == pytest.approx(5 - 1e9 * math.exp(-20), rel=1e-4)


def test_a_probability_of_all_but_one_in_float32():
    def model():
        failure = pyro.sample("failure", dist.Beta(1.0, 1.0))
        pyro.sample("y", dist.Binomial(1e9, 1 - failure), obs=tensor(1e9))

    assert_moments(draws_of(run(Langevin(model)), "failure") * 1e9, 1.0, 1.0)


def test_probabilities_of_zero_and_one_stay_finite_and_torch_is_left_as_it_was():
    chances = tensor([0.0, 1.0, 1e-12])
    model = observing(lambda x: dist.Bernoulli(chances), tensor([0.0, 1.0, 1.0]))
    assert log_density(model, 0.0) == pytest.approx(math.log(1e-12 / math.sqrt(math.tau)))
    assert dist.Bernoulli(chances).logits[2] > -17


class SolverError(Exception):
    pass


def solve(x):
    if x < 0:
        raise SolverError
    return x


@pytest.mark.parametrize("is_model", [True, False])
def test_a_claimed_exception_is_a_rejection(is_model, monkeypatch):
    def model():
        solve(pyro.sample("x", dist.Normal(0.0, 1.0)))

    def kernel():
        if is_model:
            return MetropolisHastings(model, thinning=2)
        return MetropolisHastings(potential_fn=lambda at: solve(at["x"]) ** 2 / 2, thinning=2)

    options = {"draws": 1000, "warmup": 30, "initial_params": {"x": tensor(1.0)}}
    with pytest.raises(SolverError):
        run(kernel(), **options)
    monkeypatch.setitem(integrator._EXCEPTION_HANDLERS, "own", lambda e: type(e) is SolverError)
    assert_moments(draws_of(run(kernel(), **options), "x"), *HALF_NORMAL)


def test_a_gaussian_regression_has_no_test_for_each_row():
    target = ModelTarget(observing(lambda x: dist.Normal(x * Y, x.exp() * Y), Y))
    assert target._shortcuts["y"].guard is None
