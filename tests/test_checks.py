"""The Monte Carlo checks allow for autocorrelation, and for nothing else."""

import numpy as np
import pytest
from scipy.signal import lfilter

from tests.checks import Biased, assert_moments, assert_probability


def standard_normal_chains(correlation, columns=1):
    noise = np.random.default_rng(0).normal(size=(2, 10_000, columns))
    return lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], noise, axis=1)


@pytest.mark.parametrize("correlation", [-0.5, 0.0, 0.95])
def test_right_draws_pass(correlation):
    assert_moments(standard_normal_chains(correlation, columns=30), 0.0, 1.0)


def test_small_errors_are_caught():
    draws = standard_normal_chains(0.5)
    for mean, sd in (0.1, 1.0), (0.0, 1.06):
        with pytest.raises(Biased):
            assert_moments(draws, mean, sd)
    with pytest.raises(Biased):
        assert_probability(draws > 0, 0.55)


def test_chains_that_disagree_cannot_hide_in_their_error():
    draws = standard_normal_chains(0.0) + np.array([-1.0, 1.0])[:, None, None]
    with pytest.raises(AssertionError, match="too small to judge"):
        assert_moments(draws, 0.0, 2**0.5)
