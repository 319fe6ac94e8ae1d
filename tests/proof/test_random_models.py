"""Native density and gradient are Pyro's, and awkward tensors behave as in torch."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.integrator import potential_grad

from pyro_samplers import Langevin, MetropolisHastings
from pyro_samplers.chains.problem import Problem
from pyro_samplers.target import ModelTarget
from tests.checks import assert_moments
from tests.proof.effort import sized
from tests.proof.random_models import random_model
from tests.running import draws_of, each_backend, run


@pytest.mark.parametrize("seed", range(sized(20, 400)))
def test_density_and_gradient_are_pyros(seed):
    torch.set_default_dtype(torch.float64)
    model = random_model(seed)
    target = ModelTarget(model)
    problem = Problem(target, target.draw_start() / 2, native=True)
    _, potential, _, _ = initialize_model(model)
    for _ in range(3):
        position = target.draw_start() / 2
        gradients, energy = potential_grad(potential, target.unconstrained.unpack(position.clone()))
        found = problem.density_and_gradient(position)
        close = {"rtol": 1e-8, "atol": 1e-8}
        torch.testing.assert_close(found.log_density, -energy, **close)
        torch.testing.assert_close(found.gradient, -target.unconstrained.pack(gradients), **close)


@each_backend
@pytest.mark.parametrize("far", [3, -4, 2**40, -(2**62)])
def test_an_index_out_of_range_raises(backend, far):
    """Only once the chain is under way, as it starts within 2 of the origin."""

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 30.0))
        pyro.factor("table", torch.zeros(3).cumsum(0)[(far * (x > 10).long())[None]].sum())

    with pytest.raises(IndexError):
        run(MetropolisHastings(model, backend=backend), draws=100, warmup=100)


def test_empty_tensors_add_nothing():
    def model(rows, y):
        x = pyro.sample("x", dist.Normal(1.0, 2.0).expand([2]).to_event(1))
        nothing = pyro.sample("nothing", dist.Normal(torch.zeros(0), 1.0).to_event(1))
        mean = rows @ x + x[y.long()] + nothing + x[2:].sum()
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    mcmc = run(Langevin(model, backend="native"), torch.zeros(0, 2), torch.zeros(0))
    assert draws_of(mcmc, "nothing").shape == (1, 4000, 0)
    assert_moments(draws_of(mcmc, "x"), 1.0, 2.0)
