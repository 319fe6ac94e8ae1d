"""Whole analyses on the device, as torch's default and with only the data there."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import (
    MCMC,
    SGLD,
    Gibbs,
    Langevin,
    Rejection,
    Tempered,
    importance_sample,
    scan,
    smc,
    to_arviz,
)
from tests.running import KERNELS, draws_of, run

pytestmark = pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")


@pytest.fixture(params=["default", "data only"])
def y(request, device):
    if request.param == "default":
        request.getfixturevalue("as_default")
    return torch.tensor([1.0, 2.0, 3.0, 0.5, 2.5, 1.5], device=device)


def location_and_scale(y):
    mu = pyro.sample("mu", dist.Normal(y.new_zeros(()), 3.0))
    sigma = pyro.sample("sigma", dist.LogNormal(y.new_zeros(()), 0.5))
    with pyro.plate("rows", len(y), device=y.device) as rows:
        pyro.sample("y", dist.Normal(mu, sigma), obs=y[rows])


def centred(y):
    mu = pyro.sample("mu", dist.Normal(y.new_zeros(()), 3.0))
    tau = pyro.sample("tau", dist.HalfNormal(y.new_ones(())))
    with pyro.plate("groups", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), 2.0), obs=y)


def mixture(y):
    mu = pyro.sample("mu", dist.Normal(y.new_zeros(()), 3.0))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Categorical(y.new_ones(2)))
        pyro.sample("y", dist.Normal(mu * z, 1.0), obs=y)


def counts(y):
    count = pyro.sample("count", dist.Poisson(y.new_ones(())))
    mu = pyro.sample("mu", dist.Normal(count, 1.0))
    pyro.sample("y", dist.Normal(mu, 1.0).expand(y.shape).to_event(1), obs=y)


def constrained(y):
    weights = pyro.sample("weights", dist.Dirichlet(y.new_ones(3)))
    factor = pyro.sample("factor", dist.LKJCholesky(3, y.new_ones(())))
    mu = pyro.sample("mu", dist.Uniform(y.new_zeros(()), 9.0))
    with pyro.plate("rows", 2):
        pyro.sample("y", dist.MultivariateNormal(mu * weights, scale_tril=factor), obs=y.view(2, 3))


def process(y):
    mu = pyro.sample("mu", dist.LogNormal(y.new_zeros(()), 1.0))
    covariance = torch.exp(-mu * (y - y[:, None]).square()) + torch.eye(len(y), device=y.device)
    pyro.sample("y", dist.MultivariateNormal(0 * y, covariance), obs=y)


def series(y):
    mu = pyro.sample("mu", dist.Normal(y.new_zeros(()), 1.0))

    def step(level, observed):
        level = level + mu + pyro.sample("shock", dist.Normal(y.new_zeros(()), 0.3))
        pyro.sample("y", dist.Normal(level, 1.0), obs=observed)
        return level, None

    scan(step, y.new_zeros(()), y[:3])


def tempered(model, **options):
    return Tempered(Langevin(model, **options), num_temperatures=2)


def assert_usable(mcmc, y, shape):
    mu = draws_of(mcmc, "mu")
    assert (mu.device, mu.dtype, mu.shape) == (y.device, y.dtype, shape)
    assert to_arviz(mcmc)["log_likelihood"]["y"].notnull().all()


@pytest.mark.parametrize("kernel_class", [*KERNELS, SGLD, tempered, Rejection])
def test_each_kernel_is_stored_and_resumed(kernel_class, y, tmp_path):
    def start(draws):
        pyro.set_rng_seed(0)
        kernel, path = kernel_class(location_and_scale, thinning=1), tmp_path / "run"
        return run(kernel, y, draws=draws, warmup=4, num_chains=4, checkpoint=path)

    first, resumed = start(3), start(5)
    assert all(resumed.diagnostics()["vectorised"].values()), resumed.kernel.backend_reason
    assert_usable(resumed, y, (4, 5))
    assert torch.equal(draws_of(resumed, "mu")[:, :3], draws_of(first, "mu"))
    assert torch.equal(draws_of(MCMC.load(tmp_path / "run"), "mu"), draws_of(resumed, "mu").cpu())


@pytest.mark.parametrize("model", [centred, mixture, counts, constrained, process, series])
def test_each_kind_of_model_moves_as_a_batch(model, y):
    mcmc = run(Langevin(model, thinning=1, max_tree_depth=2), y, draws=4, warmup=4, num_chains=4)
    assert all(mcmc.diagnostics()["vectorised"].values()), mcmc.kernel.backend_reason
    assert_usable(mcmc, y, (4, 4))


@pytest.mark.parametrize("driver", [MCMC, pyro.infer.MCMC])
def test_one_chain_under_each_driver(driver, y):
    kernel = Gibbs(counts, thinning=1)
    assert_usable(run(kernel, y, draws=4, warmup=4, driver=driver), y, (1, 4))


@pytest.mark.parametrize("sampler", [smc, importance_sample])
def test_particles(sampler, y):
    mu = sampler(location_and_scale, y, num_particles=200).resample(200)["mu"]
    assert mu.device == y.device and abs(mu.mean() - y.mean()) < y.std()
