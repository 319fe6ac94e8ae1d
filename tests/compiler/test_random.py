"""Native draws follow torch's distributions, and depend on the stream alone."""

import math

import pytest
import torch
from scipy import stats

from pyro_samplers.compiler import Stream, compile_function, scan

DRAWS = 2000
WEIGHTS = torch.tensor([0.1, 0.0, 0.6, 0.3], dtype=torch.float64)

# Each takes six ones.
SAMPLERS = {
    "randn": lambda x: torch.randn(6),
    "randn_like": torch.randn_like,
    "rand": lambda x: torch.rand(6),
    "rand_like": torch.rand_like,
    "randint": lambda x: torch.randint(-2, 3, (6,)) + 5 * torch.randint(2, (6,)),
    "normal": lambda x: torch.normal(x, 2 * x),
    "normal with numbers": lambda x: torch.normal(x) + torch.normal(2.0, x),
    "normal with a size": lambda x: torch.normal(1.0, 3.0, (6,)),
    "normal_": lambda x: x.clone().normal_(2, 3),
    "log_normal_": lambda x: x.clone().log_normal_(),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "exponential_": lambda x: x.clone().exponential_(3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "bernoulli": lambda x: torch.bernoulli(0.3 * x),
    "bernoulli with a number": lambda x: torch.bernoulli(x, 0.5),
    "bernoulli_": lambda x: x.clone().bernoulli_(),
    "bernoulli_ with a tensor": lambda x: x.clone().bernoulli_(0.8 * x),
    "poisson": lambda x: torch.poisson(4 * x),
    "binomial": lambda x: torch.binomial(x.cumsum(0) ** 4 + 2, 0.7 * x),
    "binomial that broadcasts": lambda x: torch.binomial(9 * x, x[0] / 3),
    "gamma": lambda x: torch._standard_gamma(0.4 * x),
    "dirichlet": lambda x: torch._sample_dirichlet(x.cumsum(0)),
    "multinomial": lambda x: torch.multinomial(WEIGHTS * x[0], 6, replacement=True),
}


def native_draws(sampler, seed):
    def draws(x):
        return scan(torch.tensor(DRAWS), DRAWS, lambda x: (x, sampler(x)), x)[1]

    return compile_function(draws, (torch.ones(6),))(torch.ones(6), stream=Stream(seed))


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution(name):
    actual = native_draws(SAMPLERS[name], seed=1)
    expected = torch.stack([SAMPLERS[name](torch.ones(6)) for _ in range(DRAWS)])
    assert actual.dtype == expected.dtype
    for summary in (lambda x: x[:, 0], lambda x: x[:, -1], lambda x: x[:, 1] - x[:, 2]):
        assert stats.ks_2samp(summary(actual), summary(expected), method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("shape", [(128,), (131,), (3, 5, 9)])
def test_many_normals_are_normal_and_independent(shape):
    draws = native_draws(lambda x: torch.randn(shape), seed=1).flatten(1)
    assert stats.kstest(draws.flatten(), "norm").pvalue > 1e-4
    for x in draws, draws**2:  # the two normals of a pair share a radius
        correlations = torch.corrcoef(x.T).fill_diagonal_(0)
        assert correlations.abs().max() < 6 / math.sqrt(DRAWS)
    squares = (draws**2).sum(1)
    assert stats.kstest(squares, stats.chi2(draws.shape[1]).cdf).pvalue > 1e-4


def test_the_seed_decides_the_draws():
    first, again, other = (native_draws(torch.randn_like, seed) for seed in (1, 1, 2))
    assert first.equal(again)
    assert (first != other).all()


def test_equal_expressions_are_separate_draws():
    def differences(x):
        return torch.randn(6) - torch.randn(6), torch._standard_gamma(x) - torch._standard_gamma(x)

    assert all(draws.all() for draws in native_draws(differences, seed=1))


def test_a_bad_parameter_gives_nan():
    native = compile_function(torch.poisson, (torch.ones(3),))
    assert native(torch.tensor([-1.0, math.nan, math.inf])).isnan().all()
    native = compile_function(torch.binomial, (torch.ones(5), torch.ones(5)))
    draws = native(torch.tensor([-1.0, 3, 3, 0, 3]), torch.tensor([0.5, 1.1, math.nan, 0.5, 1]))
    assert draws[:3].isnan().all() and draws[3:].tolist() == [0, 3]


@pytest.mark.parametrize("rows", [0, 1500])
def test_each_of_many_draws_has_its_own_parameter(rows):
    rates = torch.linspace(1e4, 1e6, 3 * rows, dtype=torch.float64).view(3, rows)
    draws = compile_function(lambda x: torch.poisson(x.T), (rates,))(rates)
    assert ((draws - rates.T).abs() < 6 * rates.T.sqrt()).all()


def test_recording_leaves_the_generator_of_torch_alone():
    before = torch.get_rng_state()
    compile_function(torch.randn_like, (torch.ones(3),))
    assert torch.get_rng_state().equal(before)
