"""The functions that loops spell out as arithmetic, in units of the last place."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special

from pyro_samplers.compiler import compile_function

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
