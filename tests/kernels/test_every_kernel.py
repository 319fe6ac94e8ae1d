"""Whatever warm-up does to a transition, a checkpoint and an executor carry it."""

from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import NUTS

from pyro_samplers import SGLD, SIR, Gibbs, Langevin, MetropolisHastings, Rejection, Tempered
from pyro_samplers.proposals import Blocks, Prior
from tests.driver.splitting import assert_same_run, seeded
from tests.running import Y, mean_and_rate


def labelled(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.sample("count", dist.Poisson(3.0))
    with pyro.plate("rows", len(y)):
        label = pyro.sample("label", dist.Categorical(torch.ones(3)))
        pyro.sample("y", dist.Normal(mu + label, 1.0), obs=y)


def two_modes(y):
    x = pyro.sample("x", dist.Normal(0.0, 3.0))
    pyro.sample("y", dist.Normal(x**2, 0.2), obs=y[2])


def minibatched(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y), subsample_size=2) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])


KERNELS = {
    "Gibbs": lambda: Gibbs(labelled),
    "Gibbs with NUTS": lambda: Gibbs(mean_and_rate, blocks={"mu": NUTS}, thinning=1),
    "discrete SIR": lambda: SIR(labelled),
    "blocks": lambda: MetropolisHastings(mean_and_rate, proposal=Blocks({"mu": Prior()})),
    "Tempered": lambda: Tempered(Langevin(two_modes)),
    "SGLD": lambda: SGLD(minibatched),
    "Rejection": lambda: Rejection(mean_and_rate),
}


@pytest.mark.parametrize("name", KERNELS)
def test_split_run_equals_a_whole_one(name, tmp_path):
    kernel, options = KERNELS[name], {"warmup": 30, "num_chains": 1}
    seeded(kernel(), Y, draws=10, checkpoint=tmp_path / "run.pt", **options)
    with ThreadPoolExecutor(1) as pool:
        elsewhere = {"executor": pool, "checkpoint": tmp_path / "run.pt"}
        split = seeded(kernel(), Y, seed=2, draws=20, **elsewhere, **options)
    assert_same_run(split, seeded(kernel(), Y, draws=20, **options))
