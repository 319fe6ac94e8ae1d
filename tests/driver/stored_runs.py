"""The runs whose checkpoints are stored. Never change them; for a new format, add files.

``python -m tests.driver.stored_runs`` writes the files that are missing.
"""

from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import NUTS

from pyro_samplers import (
    MCMC,
    SGLD,
    SIR,
    Gibbs,
    Langevin,
    MetropolisHastings,
    PlainLangevin,
    Rejection,
    Tempered,
)
from pyro_samplers.driver.checkpoint.file import VERSION
from pyro_samplers.proposals import RandomWalk

FOLDER = Path(__file__).with_name("checkpoints")
STORED_DRAWS = 20


def model(y, sd=1.0):
    mu = pyro.sample("mu", dist.Normal(0.0, sd))
    pyro.sample("rate", dist.Gamma(4.0, 2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def discrete(y):
    model(y)
    pyro.sample("count", dist.Poisson(3.0))
    pyro.sample("label", dist.Categorical(torch.tensor([0.2, 0.3, 0.5])))


def marked(y):
    model(y)
    chances = torch.tensor([0.2, 0.3, 0.5])
    pyro.sample("label", dist.Categorical(chances), infer={"enumerate": "parallel"})


def minibatched(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.sample("rate", dist.Gamma(4.0, 2.0))
    with pyro.plate("rows", len(y), subsample_size=2) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])


def wide(y):
    model(y)
    pyro.sample("x", dist.Normal(torch.zeros(260), 1.0).to_event(1))


ONE = {"num_chains": 1}
#: For each file, what makes its kernel, and its options of MCMC.
RUNS = {
    "langevin": (lambda: Langevin(model), {}),
    "sir": (lambda: SIR(model), {}),
    "metropolis": (lambda: MetropolisHastings(model), ONE),
    "walk": (
        lambda: MetropolisHastings(model, proposal=RandomWalk(1.0), thinning=2, backend="torch"),
        ONE,
    ),
    "gibbs": (lambda: Gibbs(discrete), ONE),
    "marked": (lambda: Langevin(marked), ONE),  # written while marked sites were sampled
    "summed": (lambda: Langevin(marked), ONE),
    "nuts": (lambda: Gibbs(model, blocks={"mu": NUTS}, thinning=1), ONE),
    "tempered": (lambda: Tempered(Langevin(model), num_temperatures=3), ONE),
    "plain": (lambda: PlainLangevin(model), ONE),
    "sgld": (lambda: SGLD(minibatched), ONE),
    "rejection": (lambda: Rejection(model), ONE),
    "wide": (lambda: Langevin(wide), ONE | {"save_params": ["mu", "rate"]}),
}


def continued(path, draws, kernel=None):
    make, options = RUNS[path.stem.split("-")[1]]
    options = {"num_chains": 2, "disable_progbar": True, "checkpoint": path} | options
    pyro.set_rng_seed(1)
    mcmc = MCMC(kernel or make(), draws, 100, **options)
    mcmc.run(torch.tensor([1.0, 2.0, 3.0]))
    return mcmc


if __name__ == "__main__":
    for name in RUNS:
        if not (path := FOLDER / f"v{VERSION}-{name}.pt").exists():
            continued(path, STORED_DRAWS)
