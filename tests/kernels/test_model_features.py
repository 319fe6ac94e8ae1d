"""Whatever a continuous Pyro model may contain, against its exact posterior."""

import math
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample

from pyro_samplers import MCMC, Langevin, MetropolisHastings, to_arviz
from pyro_samplers.kernels.sampler import build_sampler
from tests.checks import assert_moments, assert_posterior
from tests.running import (
    MEAN_AND_RATE,
    NORMAL_MEAN,
    Y,
    draws_of,
    each_backend,
    each_exact_kernel,
    each_kernel,
    mean_and_rate,
    normal_mean,
    run,
)


def one_sided_supports():
    pyro.sample("positive", dist.Gamma(3.0, 2.0))
    pyro.sample("nonnegative", dist.HalfNormal(1.0))
    pyro.sample("greater", dist.Pareto(2.0, 20.0))
    below = pyro.sample("less", dist.ImproperUniform(constraints.less_than(1.0), (), ()))
    pyro.factor("decay", below)
    return {
        "positive": (1.5, math.sqrt(3) / 2),
        "nonnegative": (math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi)),
        "greater": (40 / 19, math.sqrt(4 * 20 / (19**2 * 18))),
        "less": (0.0, 1.0),
    }


def bounded_supports():
    pyro.sample("unit", dist.Beta(2.0, 3.0))
    pyro.sample("interval", dist.Uniform(-2.0, 4.0))
    pyro.sample("simplex", dist.Dirichlet(torch.tensor([2.0, 3.0, 5.0])))
    shares = torch.tensor([0.2, 0.3, 0.5])
    return {
        "unit": (0.4, 0.2),
        "interval": (1.0, math.sqrt(3)),
        "simplex": (shares, (shares * (1 - shares) / 11).sqrt()),
    }


def structured_supports():
    factor = pyro.sample("factor", dist.LKJCholesky(3, 2.0))
    pyro.deterministic("correlation", (factor[2] * factor[1]).sum())
    pair = pyro.sample("ordered", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    pyro.factor("normal", -pair.square().sum() / 2)
    pyro.deterministic("cosine", pyro.sample("angle", dist.VonMises(3.0, 2.0)).sub(3).cos())
    resultant = (torch.special.i1(torch.tensor(2.0)) / torch.special.i0(torch.tensor(2.0))).item()
    return {
        "correlation": (0.0, math.sqrt(1 / 6)),
        "ordered": (torch.tensor([-1.0, 1.0]) / math.sqrt(math.pi), math.sqrt(1 - 1 / math.pi)),
        "cosine": (resultant, math.sqrt(1 - resultant / 2 - resultant**2)),
    }


def covariance_matrix():
    matrix = pyro.sample("matrix", dist.Wishart(torch.tensor(6.0), scale_tril=torch.eye(2)))
    pyro.deterministic("top_row", matrix[0])
    return {"top_row": (torch.tensor([6.0, 0.0]), torch.tensor([12.0, 6.0]).sqrt())}


def plates_masks_and_scales():
    with pyro.plate("columns", 2, dim=-1), pyro.plate("rows", 2, dim=-2):
        grid = pyro.sample("grid", dist.Normal(0.0, 1.0))
        seen = torch.tensor([[True, False], [True, True]])
        data = torch.tensor([[4.0, math.nan], [-4.0, 0.0]])
        with poutine.mask(mask=seen), poutine.scale(scale=3.0):
            pyro.sample("y", dist.Normal(grid, 1.0), obs=data)
    for index in pyro.plate("loop", 2):
        pyro.factor(f"tilt_{index}", pyro.sample(f"x_{index}", dist.Normal(0.0, 1.0)) * index)
    return {
        "grid": (torch.tensor([[3.0, 0.0], [-3.0, 0.0]]), torch.where(seen, 0.5, 1.0)),
        "x_0": (0.0, 1.0),
        "x_1": (1.0, 1.0),
    }


@poutine.reparam(config={"x": LocScaleReparam(0.0)})
def reparameterised():
    pyro.sample("x", dist.Normal(pyro.sample("loc", dist.Normal(1.0, 3.0)), 4.0))
    return {"x": (1.0, 5.0), "x_decentered": (0.0, 1.0)}


class Line(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[torch.nn.Linear](1, 1)
        self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2))
        self.linear.bias.data.fill_(-1.0)  # a parameter, which stays as it is

    def forward(self):
        pyro.sample("y", dist.Normal(self.linear(torch.ones(3, 1))[:, 0], 1.0), obs=Y - 1)
        return {"linear.weight": NORMAL_MEAN["mu"]}


def bound_set_by_a_latent():
    top = pyro.sample("top", dist.Gamma(4.0, 1.0))
    pyro.sample("x", dist.Uniform(0.0, top))
    return {"top": (4.0, 2.0), "x": (2.0, math.sqrt(8 / 3))}


def data_that_bound_a_latent():
    top = pyro.sample("top", dist.Gamma(2.0, 1.0))
    pyro.sample("y", dist.Uniform(0.0, top), obs=torch.tensor(9.0))
    return {"top": (10.0, 1.0)}


#: Each returns the mean and sd of its sites.
MODELS = {
    "one-sided": one_sided_supports,
    "bounded": bounded_supports,
    "structured": structured_supports,
    "covariance": covariance_matrix,
    "plates": plates_masks_and_scales,
    "reparam": reparameterised,
    "module": Line(),
    "moving bound": bound_set_by_a_latent,
    "bounding data": data_that_bound_a_latent,
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def answer_of(model, mcmc):
    first = {name: draws[0] for name, draws in mcmc.get_samples().items()}
    with pyro.validation_enabled(False):
        return poutine.condition(model, first)()


@each_exact_kernel
@each_model
def test_native_posterior(kernel_class, model):
    mcmc = run(kernel_class(model, backend="native"), warmup=500, num_chains=2)
    posterior = to_arviz(mcmc, log_likelihood=False)["posterior"]
    for name, (mean, sd) in answer_of(model, mcmc).items():
        assert_moments(posterior[name].values, mean, sd, name)


@pytest.mark.parametrize(
    "kernel_class",
    [MetropolisHastings, pytest.param(partial(Langevin, step_size=1e-4, num_steps=1), id="MALA")],
)
@each_model
def test_torch_back_end_moves_on_the_same_density(kernel_class, model):
    mcmc = run(kernel_class(model, backend="torch", thinning=2), draws=20, warmup=0)
    log_densities = mcmc.diagnostics()["sample stats"]["chain 0"]["lp"]
    assert len(set(log_densities)) > 1
    native = kernel_class(model, backend="native")
    compiled = build_sampler(native, (), {}).plan.compiled
    layout = compiled.target.constrained
    last = layout.pack({name: draws[-1] for name, draws in mcmc.get_samples().items()})
    found = compiled.density(compiled.target.unconstrain(last)).log_density
    assert found.item() == pytest.approx(log_densities[-1], abs=1e-3)


@each_kernel
@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_draws_have_the_dtype_of_the_model(kernel_class, backend, dtype):
    torch.set_default_dtype(dtype)
    kernel = kernel_class(mean_and_rate, backend=backend, thinning=1)
    for driver in MCMC, pyro.infer.MCMC:
        mcmc = run(kernel, Y.to(dtype), draws=4, warmup=0, driver=driver)
        assert {draws.dtype for draws in mcmc.get_samples().values()} == {dtype}


@each_exact_kernel
def test_float64_posterior(kernel_class):
    torch.set_default_dtype(torch.float64)
    assert_posterior(run(kernel_class(mean_and_rate), Y.double()), MEAN_AND_RATE)


def test_sites_of_two_dtypes():
    def model(y):
        normal_mean(y)
        pyro.sample("wide", dist.Normal(torch.tensor(1e9, dtype=torch.float64), 1.0))

    mcmc = run(Langevin(model), Y)
    assert draws_of(mcmc, "mu").dtype == torch.float32
    assert_posterior(mcmc, NORMAL_MEAN | {"wide": (1e9, 1.0)})
