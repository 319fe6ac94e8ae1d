"""Native density and gradient are Pyro's, and awkward tensors behave as in torch."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.integrator import potential_grad

from pyro_samplers import Langevin, MetropolisHastings, ModelError
from pyro_samplers.chains.backend import Backend
from pyro_samplers.chains.compiled_model import CompiledModel, find_start
from pyro_samplers.compiler import NotCompilable
from pyro_samplers.target import ModelTarget
from tests.checks import assert_moments
from tests.proof.deciding_models import CHANCES, CONTAINERS, VALUES, Ramp, deciding_model
from tests.proof.effort import sized
from tests.proof.random_models import random_model
from tests.running import draws_of, each_backend, run


@pytest.mark.parametrize("seed", range(sized(20, 400)))
def test_density_and_gradient_are_pyros(seed):
    torch.set_default_dtype(torch.float64)
    model = random_model(seed)
    target = ModelTarget(model)
    compiled = CompiledModel(target, target.draw_start() / 2, Backend(True, ""))
    _, potential, _, _ = initialize_model(model)
    for _ in range(3):
        position = target.draw_start() / 2
        gradients, energy = potential_grad(potential, target.unconstrained.unpack(position.clone()))
        found = compiled.density_and_gradient(position)
        close = {"rtol": 1e-8, "atol": 1e-8}
        torch.testing.assert_close(found.log_density, -energy, **close)
        torch.testing.assert_close(found.gradient, -target.unconstrained.pack(gradients), **close)


def traced(model, values):
    """The log density and its slope in ``x`` by Pyro's own trace, with its constraints checked."""
    values["x"].requires_grad_()
    trace = poutine.trace(poutine.condition(model, values)).get_trace()
    sites = [site for site in trace.nodes.values() if site["type"] == "sample"]
    for site in sites:
        ranges = [(site["fn"].support, site["value"])]
        ranges += [(Ramp.arg_constraints["rate"], site["fn"].rate)] if site["name"] == "y" else []
        if not all(constraint.check(value).all() for constraint, value in ranges):
            return -math.inf, None
    total = sum(site["fn"].log_prob(site["value"]).sum().double() for site in sites)
    return total.item(), torch.autograd.grad(total, values["x"])[0].item()


def assert_follows_the_trace(model, *natives):
    target = ModelTarget(model, allow_discrete=True)
    example = find_start(target, (target.draw_start() for _ in range(100)))
    densities = [
        CompiledModel(target, example, Backend(native, "")).density_and_gradient
        for native in natives
    ]
    drawn = poutine.trace(model).get_trace().nodes  # for their dtypes
    for j, k in zip(torch.arange(VALUES), torch.randperm(VALUES), strict=True):
        values = {"x": torch.randn((), dtype=torch.float32), "j": j, "k": k}
        position = target.unconstrained.pack(values)
        expected, slope = traced(model, {n: x.to(drawn[n]["value"]) for n, x in values.items()})
        for density in densities:
            found = density(position)
            close = {"rel": 1e-5, "abs": 1e-4}  # Pyro's is in part float32
            assert found.log_density.item() == pytest.approx(expected, **close), position
            gradient = found.gradient[target.unconstrained.spans["x"]].item()
            assert slope is None or gradient == pytest.approx(slope, **close), position


@pytest.mark.parametrize("seed", range(sized(8, 300)))
def test_decisions_are_pyros(seed):
    torch.set_default_dtype([torch.float32, torch.float64][seed % 2])
    assert_follows_the_trace(deciding_model(seed), True, False)


@pytest.mark.parametrize("seed", range(len(CONTAINERS) * sized(1, 5)))
def test_a_latent_in_a_container_is_guarded_or_refused(seed):
    model = deciding_model(seed, CONTAINERS)
    try:
        assert_follows_the_trace(model, True)
    except NotCompilable as error:
        assert "varying value" in str(error)
    assert_follows_the_trace(model, False)


@pytest.mark.parametrize("seed", range(len(CHANCES) * sized(1, 5)))
def test_a_model_that_draws_is_refused(seed):
    with pytest.raises(ModelError, match="random"):
        run(MetropolisHastings(deciding_model(seed, CHANCES)), draws=10, warmup=0)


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
