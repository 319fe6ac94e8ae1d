"""``map_over_draws``, through ``ancestral_sample``."""

import tracemalloc
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import ancestral_sample
from pyro_samplers.compiler.trace.recorder import active_recorder
from pyro_samplers.particles import mapping
from tests.checks import assert_mean, assert_moments


@pytest.fixture
def only_native(monkeypatch):
    """Compile whatever the size, in several blocks, and fail on any other way."""
    monkeypatch.setattr(mapping, "_ELEMENTS_WORTH_COMPILING", 0)
    monkeypatch.setattr(mapping, "_ELEMENTS_PER_NATIVE_BLOCK", 700)
    for name in "_vmap_blocks", "_one_by_one":
        monkeypatch.setattr(mapping, name, lambda *args: pytest.fail("It did not run natively."))


def regression(x, y, shift=lambda: 0.0):
    mean = pyro.deterministic("mean", pyro.sample("slope", dist.Normal(0.0, 1.0)) * x)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean + shift(), 1.0), obs=y)


@pytest.mark.parametrize(
    "fn",
    [
        dist.Beta(2.0, 3.0),
        dist.Dirichlet(torch.tensor([1.0, 2.0, 3.0])),
        dist.StudentT(10.0),
        dist.Binomial(10, 0.3),
        dist.GammaPoisson(5.0, 2.0),
        dist.MultivariateNormal(torch.zeros(2), torch.eye(2) + 1),
    ],
    ids=lambda fn: type(fn).__name__,
)
def test_native_rows_are_independent_draws(fn, only_native):
    draws = ancestral_sample(lambda: pyro.sample("x", fn), num_samples=4000)["x"]
    assert draws.dtype == fn.sample().dtype
    assert_moments(draws[None], fn.mean, fn.stddev)
    assert not torch.equal(draws[:100], draws[700:800])


def test_native_rows_follow_the_given_ones_and_a_seed_repeats_them(only_native):
    x, slopes = torch.tensor([1.0, 2.0, 3.0]), torch.linspace(-50, 50, 1001)
    runs = []
    for seed in 1, 1, 2:  # the second finds the code of the first
        torch.manual_seed(seed)
        runs.append(ancestral_sample(regression, x, x, given={"slope": slopes}))
    assert list(runs[0]) == ["slope", "mean", "y"]
    torch.testing.assert_close(runs[0]["mean"], slopes[:, None] * x)
    assert_moments((runs[0]["y"] - runs[0]["mean"])[None], 0.0, 1.0)
    assert torch.equal(runs[0]["y"], runs[1]["y"]) and not torch.equal(runs[0]["y"], runs[2]["y"])


def test_native_draws_from_a_wrong_distribution_are_dropped(monkeypatch):
    monkeypatch.setattr(mapping, "_ELEMENTS_WORTH_COMPILING", 0)
    x = torch.ones(3)
    draws = ancestral_sample(regression, x, x, lambda: 0.5 * bool(active_recorder()))
    assert_mean((draws["y"] - draws["mean"])[None], 0.0)


def test_an_error_of_torch_at_one_draw_is_not_turned_into_nan(monkeypatch):
    def model():
        variance = pyro.sample("variance", dist.Normal(1.0, 1.0))
        pyro.deterministic("factor", torch.linalg.cholesky(variance * torch.eye(2)))

    monkeypatch.setattr(mapping, "_ELEMENTS_WORTH_COMPILING", 0)
    variances = torch.ones(200)
    variances[7] = -1.0
    with pytest.raises(torch.linalg.LinAlgError):
        ancestral_sample(model, given={"variance": variances})


def test_a_large_model_is_compiled_and_needs_little_beyond_its_result(monkeypatch):
    monkeypatch.setattr(mapping, "_vmap_blocks", lambda *args: pytest.fail("It was batched."))
    x = torch.randn(20_000)
    run = partial(ancestral_sample, regression, x, x, return_sites="y")
    run(num_samples=200)
    tracemalloc.start()  # it sees NumPy's memory, which holds the result and native code's blocks
    try:
        result, peak = run(num_samples=500)["y"], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.nbytes < peak < 1.3 * result.nbytes


@pytest.mark.parametrize("delay, is_shown", [(0, True), (3600, False)])
def test_the_bar_waits(delay, is_shown, monkeypatch, capsys):
    monkeypatch.setattr(mapping, "_BAR_DELAY", delay)
    ancestral_sample(regression, torch.ones(3), None, num_samples=10)
    assert ("Simulate" in capsys.readouterr().err) == is_shown
