"""The package's R-hat and ESS are ArviZ's."""

import arviz as az
import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

from pyro_samplers.diagnostics.estimator import Estimator, estimate
from pyro_samplers.warmup.mixing import worst_autocorrelation_time

STATISTICS = Estimator.r_hat, Estimator.bulk_ess, Estimator.tail_ess, Estimator.mean_ess


def varied_columns(chains, count):
    random = np.random.default_rng(count)
    noise = random.normal(size=(chains, count))
    slow, slower, swinging = (lfilter([1], [1, -rho], noise) for rho in (0.7, 0.98, -0.8))
    each = np.arange(chains)[:, None]
    columns = [
        *(noise, slow, slower, swinging, noise.cumsum(1), noise + 3 * each, noise * (1 + each)),
        *(slow.round(), slow > 0, slower > 5, random.poisson(2, noise.shape)),
        *((1e6 * noise).round().repeat(3, axis=1)[:, :count], 1.7e9 + slow),
        *(random.standard_cauchy(noise.shape), np.exp(40 * noise)),
    ]
    return np.stack(columns, axis=-1, dtype=float)


def scores(x):
    return stats.norm.ppf((stats.rankdata(x) - 3 / 8) / (x.size + 1 / 4)).reshape(x.shape)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("chains", [1, 2, 4])
@pytest.mark.parametrize("count", [4, 7, 12, 37, 100, 1003])
def test_the_estimates_are_arvizs(chains, count):
    draws = varied_columns(chains, count)
    r_hat, *sizes = estimate(draws, *STATISTICS)
    columns = np.moveaxis(draws, -1, 0)
    for method, found in zip(["bulk", "tail", "mean"], sizes, strict=True):
        tails = {"prob": (0.05, 0.95)} if method == "tail" else {}
        expected = [az.ess(x, method=method, **tails) for x in columns]
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    if chains > 1:
        expected = [az.rhat(x) for x in columns]
    else:  # ArviZ splits no lone chain
        halves = [np.stack([x[0, : count // 2], x[0, -(count // 2) :]]) for x in columns]
        both = [(x, np.abs(x - np.median(x))) for x in halves]
        expected = [max(az.rhat(scores(x), method="identity") for x in pair) for pair in both]
        r_hat, expected = (r_hat, expected) if count >= 8 else ([], [])
    np.testing.assert_allclose(np.minimum(r_hat, 1e6), np.minimum(expected, 1e6), rtol=1e-6)


def test_a_column_is_judged_alike_in_any_chunk():
    draws = varied_columns(2, 300)
    alone = estimate(draws, *STATISTICS)
    np.testing.assert_allclose(estimate(np.tile(draws, 20), *STATISTICS), np.tile(alone, 20))


@pytest.mark.parametrize("count", [20, 30, 50, 100, 250])
def test_a_coin_that_splits_evenly_has_a_constant_spread_and_not_a_slow_one(count):
    flips = np.resize([0.0, 1.0], (count, 1))
    assert worst_autocorrelation_time(flips) == 1


def test_nan_and_too_few_draws_give_nan():
    draws = varied_columns(2, 50)[..., :2]
    draws[0, 7, 1] = np.nan
    assert np.isnan(estimate(draws, *STATISTICS)).tolist() == [[False, True]] * 4
    assert np.isnan(estimate(draws[:, :3], *STATISTICS)).all()
