"""SGLD: known answers, its options, and the cost of a step."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.minibatch_data import logistic_data
from benchmarks.minibatch_runs import logistic
from pyro_samplers import SGLD, Langevin, ModelError, SamplingWarning, to_arviz
from pyro_samplers.chains import compiled_model
from pyro_samplers.kernels.sampler import build_sampler
from tests.checks import Biased, assert_mean, assert_moments
from tests.running import draws_of, each_driver, run, standard_normal

pytestmark = pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")


def normal_mean(y, batch_size=100):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y), subsample_size=batch_size) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])


def points(count=1000):
    noise = torch.randn(count)
    return 0.5 + (noise - noise.mean()) / noise.std()


@each_driver
@pytest.mark.parametrize("control_variates", [True, False])
def test_known_answer(driver, control_variates):
    kernel = SGLD(normal_mean, control_variates=control_variates)
    mcmc = run(kernel, points(), draws=2000, driver=driver)
    assert kernel.backend == "native"
    assert_moments(draws_of(mcmc, "mu"), 0.4995, 0.0316)


def test_known_answer_through_torch():
    mcmc = run(SGLD(normal_mean, backend="torch", thinning=6), points(), draws=300, warmup=20)
    assert_moments(draws_of(mcmc, "mu"), 0.4995, 0.0316)


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
def test_the_check_of_a_run_counts_a_step_as_its_share_of_the_data(monkeypatch):
    counted = []
    monkeypatch.setattr(compiled_model, "verify", lambda *args: counted.append(args[-1]))
    run(SGLD(normal_mean, thinning=10), points(), draws=100, warmup=20, num_chains=1)
    assert counted[-1] == pytest.approx(100 * 10 * 100 / 1000)


def test_a_batch_that_is_not_scaled_up_is_caught():
    def unscaled(y):
        with pyro.poutine.scale(scale=0.1):
            normal_mean(y)

    with pytest.raises(Biased):
        assert_moments(draws_of(run(SGLD(unscaled), points(), draws=500), "mu"), 0.4995, 0.0316)


def test_defaults_on_logistic_regression_with_a_million_rows():
    """There the Laplace approximation is exact to within a small part of the tolerance."""
    x, y = map(torch.from_numpy, logistic_data(1_000_000, columns=5))
    x[:, 1] = 30 * x[:, 1] + 50 * x[:, 2]
    x[:, 3] = x[:, 3] > 3  # a rare category
    mode = torch.zeros(5, dtype=torch.float64)
    for _ in range(6):
        p = torch.sigmoid(x @ mode)
        covariance = torch.inverse(x.T @ (x * (p * (1 - p))[:, None]) + torch.eye(5))
        mode += covariance @ (x.T @ (y - p) - mode)
    draws = draws_of(run(SGLD(logistic), x, y, 200, draws=1500, warmup=1000), "weights")
    assert_mean(draws, mode)
    assert ((draws.std(1) / covariance.diagonal().sqrt() - 1).abs() < 0.1).all()


class Largest(TorchDispatchMode):
    """Notes the most elements that any operator gives."""

    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_a_step_touches_only_its_minibatch():
    y = points(200_000)
    _, plan, transition = build_sampler(SGLD(normal_mean, backend="torch"), (y,), {})
    state = plan.density(plan.example)
    with Largest() as largest:
        transition.step(state)
    assert largest.size == 100
    native = build_sampler(SGLD(normal_mean, backend="native"), (y,), {})
    assert native.transition.estimate.on_rows.frame_size < 2000


def test_a_given_step_is_used_to_the_letter():
    """With no control variates, the gradient's variance N²/n adds to the step's own bias."""
    kernel = SGLD(normal_mean, step_size=2e-4, control_variates=False)
    with pytest.warns(SamplingWarning, match="step is too long"):
        mcmc = run(kernel, points())
    variance = (1 + 2e-4 * 9990 / 2) / (1 - 2e-4 * 1001 / 2) / 1001
    assert_moments(draws_of(mcmc, "mu"), 0.4995, math.sqrt(variance))


def test_the_schedule_counts_steps_since_warm_up():
    def schedule(step):
        return torch.where(step < 8000, 1.0, 0.2)

    kernel = SGLD(standard_normal, step_size=1.0, schedule=schedule, thinning=2)
    with pytest.warns(SamplingWarning, match="step is too long"):
        draws = draws_of(run(kernel, draws=20_000), "x")
    assert kernel.backend == "native"
    assert_moments(draws[:, :4000], 0.0, math.sqrt(2))
    assert_moments(draws[:, 4020:], 0.0, math.sqrt(1 / 0.9))


def test_a_schedule_that_runs_out_warns():
    with pytest.warns(SamplingWarning, match="schedule that is not positive"):
        run(SGLD(standard_normal, schedule=lambda step: 1 - step / 100), draws=200)


def test_several_plates_and_pyro_subsample():
    def model(grid, other):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("a", 40, subsample_size=10), pyro.plate("b", 50, subsample_size=5):
            pyro.sample("grid", dist.Normal(mu, 1.0), obs=pyro.subsample(grid, event_dim=0))
        with pyro.plate("c", len(other), subsample_size=20) as rows:
            pyro.sample("other", dist.Normal(mu, 1.0), obs=other[rows])

    mcmc = run(SGLD(model), points(2000).view(50, 40), points(5000) - 1, draws=2000)
    assert_moments(draws_of(mcmc, "mu"), -1500 / 7001, 7001**-0.5)


def test_the_export_covers_every_row():
    y = points()
    mcmc = run(SGLD(normal_mean), y, draws=20)
    expected = dist.Normal(draws_of(mcmc, "mu")[..., None], 1.0).log_prob(y)
    torch.testing.assert_close(torch.tensor(to_arviz(mcmc)["log_likelihood"]["y"].values), expected)
    assert pyro.poutine.trace(normal_mean).get_trace(y).nodes["y"]["value"].shape == (100,)


def test_exact_kernels_point_to_it():
    with pytest.raises(ModelError, match="'rows' subsamples 100 of 1000.*SGLD"):
        run(Langevin(normal_mean), points())


def test_a_latent_in_the_minibatch_is_refused():
    def model():
        with pyro.plate("rows", 10, subsample_size=2):
            pyro.sample("local", dist.Normal(0.0, 1.0))

    with pytest.raises(ModelError, match="'local' is inside the subsampled plate 'rows'"):
        run(SGLD(model))


@pytest.mark.parametrize(
    "option", [{"step_size": 0}, {"schedule": 0.5}, {"schedule": lambda step: 1 / step}]
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        SGLD(normal_mean, **option)
