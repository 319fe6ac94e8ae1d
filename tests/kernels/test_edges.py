"""Mass that lies closer to the edge of a support than float32 resolves."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from pyro_samplers import Langevin, MetropolisHastings
from pyro_samplers.target import ModelTarget
from tests.checks import assert_mean, assert_probability
from tests.running import draws_of, run

each_kernel = pytest.mark.parametrize("kernel_class", [Langevin, MetropolisHastings])
SPARSE = {
    "Beta": lambda dtype: dist.Beta(torch.tensor([0.05, 2.0], dtype=dtype), 0.1),
    "Dirichlet": lambda dtype: dist.Dirichlet(torch.tensor([[0.1, 0.05, 0.2]] * 2, dtype=dtype)),
    "Gamma": lambda dtype: dist.Gamma(torch.tensor([0.01, 3.0], dtype=dtype), 1.0),
}


@each_kernel
def test_a_share_that_may_be_all_but_one(kernel_class):
    def model():
        share = pyro.sample("share", dist.Beta(0.05, 0.05))
        pyro.sample("seen", dist.Bernoulli(0.2 + 0.6 * share), obs=torch.tensor(1.0))

    prior = stats.beta(0.05, 0.05)
    mean = (0.2 * prior.mean() + 0.6 * prior.moment(2)) / 0.5
    assert_mean(draws_of(run(kernel_class(model)), "share"), mean)


@each_kernel
def test_sparse_weights(kernel_class):
    def model():
        pyro.sample("weights", dist.Dirichlet(torch.full((4,), 0.05)))

    assert_mean(draws_of(run(kernel_class(model)), "weights"), 0.25)


def test_a_vague_gamma():
    draws = draws_of(run(Langevin(lambda: pyro.sample("x", dist.Gamma(0.001, 0.001)))), "x")
    assert_probability(draws > 1e-30, stats.gamma(0.001, scale=1000).sf(1e-30))


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("far", [-120.0, 25.0])
def test_far_out_float32_has_the_density_and_gradient_of_float64(name, far):
    def at(dtype):
        target = ModelTarget(lambda: pyro.sample("x", SPARSE[name](dtype).to_event(1)))
        position = torch.ones(target.unconstrained.size, dtype=torch.float64)
        position[0] = far
        log_density = target.evaluate(position.requires_grad_()).log_density
        return log_density, *torch.autograd.grad(log_density, position)

    torch.testing.assert_close(at(torch.float32), at(torch.float64), rtol=1e-4, atol=1e-4)
