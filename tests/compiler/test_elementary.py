"""The functions that loops spell out as arithmetic, in units of the last place."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special

from pyro_samplers.compiler import compile_function

from .agreement import assert_same, normals, with_gradients

RANDOM = np.random.default_rng(0)
MAGNITUDES = np.concatenate([10 ** RANDOM.uniform(-320, 308, 5000), RANDOM.uniform(0, 3, 20_000)])
EXPONENTS = np.concatenate([RANDOM.uniform(-750, 709.7, 20_000), MAGNITUDES[MAGNITUDES < 700]])
EXPONENTS = np.concatenate([EXPONENTS, -MAGNITUDES])
ANGLES = np.concatenate([EXPONENTS, np.arange(1, 60_000, 7) * math.pi / 2])


def native_values(function, points):
    points = torch.tensor(points)
    return compile_function(function, (points,))(points).numpy()


@pytest.mark.parametrize(
    "function, reference, points",
    [
        (torch.exp, np.exp, EXPONENTS),
        (torch.expm1, np.expm1, EXPONENTS),
        (torch.tanh, np.tanh, EXPONENTS),
        (torch.log, np.log, MAGNITUDES),
        (torch.log1p, np.log1p, np.concatenate([MAGNITUDES, -MAGNITUDES[MAGNITUDES < 1]])),
        (torch.sin, np.sin, ANGLES),
        (torch.cos, np.cos, ANGLES),
        (torch.sigmoid, special.expit, EXPONENTS[EXPONENTS > -700]),
        (F.logsigmoid, special.log_expit, EXPONENTS),
    ],
)
def test_within_four_units_in_the_last_place(function, reference, points):
    expected = reference(points)
    errors = abs(native_values(function, points) - expected) / np.spacing(abs(expected))
    assert errors.max() <= 4


def test_exp_overflows_where_it_should():
    points = np.array([709.78, 709.79, 710, 1e3, 1e300, math.inf, -745.1, -745.2, -1e300])
    np.testing.assert_allclose(native_values(torch.exp, points), torch.tensor(points).exp(), 1e-15)


@pytest.mark.parametrize(
    "function, reference", [(torch.lgamma, special.gammaln), (torch.digamma, special.digamma)]
)
def test_gamma_functions(function, reference):
    """They cross zero, so the error is absolute below one."""
    positive = MAGNITUDES[(1e-150 < MAGNITUDES) & (MAGNITUDES < 1e300)]
    points = np.concatenate([positive, RANDOM.uniform(0, 40, 5000), np.arange(-20, 0) + 0.3])
    actual = native_values(function, points)
    np.testing.assert_allclose(actual, reference(points), rtol=2e-14, atol=2e-14)


def test_powers():
    """The error grows with the logarithm of the result, but whole exponents are exact."""
    bases = 10 ** RANDOM.uniform(-100, 100, 5000)
    errors = abs(native_values(lambda x: x**2.7, bases) / bases**2.7 - 1)
    assert (errors <= 4 * np.spacing(1.0) * (1 + abs(np.log(bases**2.7)))).all()
    assert (native_values(lambda x: 3**x, np.arange(30.0)) == 3 ** np.arange(30)).all()


ODD = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 7.0, 1e100, 1e-100, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize(
    "exponents",
    [
        [0, 1, 2, 5, 24, 255],
        [-3, -2, -1, 0, 1, 2],
        [0, 1, 2, 3, 256, 1001],
        [0, 1, 0.5, -2, -1.5, 3],
        [0, 2, math.inf, -math.inf, math.nan, 1],
        [13] * 6,
        [-6] * 6,
    ],
)
@pytest.mark.parametrize("shape", [(72,), (72, 1), (1,)])
def test_powers_whose_exponents_are_data(exponents, shape):
    exponent = torch.tensor(exponents, dtype=torch.float64).repeat(12)
    function = with_gradients(lambda x: ((x**exponent).detach(), (x**exponent).sum()))
    x = torch.tensor(ODD).repeat_interleave(6)
    native = compile_function(function, (normals(*shape),))
    for point in x.reshape(-1, *shape):
        assert_same(native(point), function(point), tolerance=1e-12)


def test_powers_of_integers_by_data_are_exact():
    exponent, x = torch.arange(30), torch.tensor([3, -3, 2]).repeat(10)
    assert_same(compile_function(lambda x: x**exponent, (x + 1,))(x), x**exponent, tolerance=0)


@pytest.mark.parametrize("exposures", [[0.0, 0.5, 3e5], [-1.0, 2.0, 1.0], [1.0, 2.0, math.inf]])
def test_the_logarithm_of_a_rate_with_an_exposure(exposures):
    exposure, x = torch.tensor(exposures).repeat(12), torch.tensor(ODD).repeat_interleave(3)
    function = with_gradients(lambda x: (exposure * x.exp()).log())
    assert_same(compile_function(function, (normals(36),))(x), function(x))
