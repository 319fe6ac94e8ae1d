"""Short runs, and the small models that several suites share."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import MCMC, NUTS, SIR, Gibbs, Langevin, MetropolisHastings, PlainLangevin

GRADIENT_FREE = [MetropolisHastings, SIR]
EXACT = [*GRADIENT_FREE, Langevin, NUTS]
KERNELS = [*EXACT, PlainLangevin, Gibbs]

each_kernel = pytest.mark.parametrize("kernel_class", KERNELS)
each_exact_kernel = pytest.mark.parametrize("kernel_class", EXACT)
each_gradient_free_kernel = pytest.mark.parametrize("kernel_class", GRADIENT_FREE)
each_backend = pytest.mark.parametrize("backend", ["native", "torch"])
each_driver = pytest.mark.parametrize("driver", [MCMC, pyro.infer.MCMC], ids=["ours", "pyro"])


def run(kernel, *args, draws=4000, warmup=300, driver=MCMC, **options):
    mcmc = driver(kernel, draws, warmup, disable_progbar=True, **options)
    mcmc.run(*args)
    return mcmc


def draws_of(mcmc, name):
    return mcmc.get_samples(group_by_chain=True)[name]


def standard_normal():
    pyro.sample("x", dist.Normal(0.0, 1.0))


def normal_mean(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


Y = torch.tensor([1.0, 2.0, 3.0])
NORMAL_MEAN = {"mu": (1.5, 0.5)}


def mean_and_rate(y):
    """A real site and a positive one, declared out of sorted order."""
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    pyro.sample("wait", dist.Exponential(rate), obs=torch.tensor(1.0))
    normal_mean(y)


MEAN_AND_RATE = NORMAL_MEAN | {"rate": (1.5, math.sqrt(3) / 2)}


def nested_uniforms():
    a = pyro.sample("a", dist.Uniform(0.0, 1.0))
    pyro.sample("b", dist.Uniform(0.0, a))


NESTED_UNIFORMS = {"a": (0.5, math.sqrt(1 / 12)), "b": (0.25, math.sqrt(7) / 12)}
