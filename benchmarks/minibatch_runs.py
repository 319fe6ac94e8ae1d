"""The cost of one step of SGLD."""

import warnings

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from benchmarks.minibatch_data import BATCH_SIZES, logistic_data, rows_of
from benchmarks.plan import Job
from benchmarks.timing import Figures, seconds
from pyro_samplers import MCMC, SGLD, SamplingWarning

STEPS_PER_DRAW, DRAWS = 500, 20


def logistic(x: Tensor, y: Tensor, batch_size: int) -> None:
    weights = pyro.sample("weights", dist.Normal(x.new_zeros(x.shape[1]), 1.0).to_event(1))
    with pyro.plate("rows", len(y), subsample_size=batch_size) as rows:
        pyro.sample("y", dist.Bernoulli(logits=x[rows] @ weights), obs=y[rows])


def steps(job: Job) -> Figures:
    """Microseconds per step of one chain, the draw of the minibatch included."""
    x, y = map(torch.from_numpy, logistic_data(rows_of(job.posterior)))
    warnings.simplefilter("ignore", SamplingWarning)  # the chain is timed, and not tuned
    figures = {}
    for batch_size in BATCH_SIZES:
        for label, cancels in ("sgld", False), ("sgld-cv", True):
            kernel = SGLD(
                logistic, step_size=1e-9, control_variates=cancels, thinning=STEPS_PER_DRAW
            )
            mcmc = MCMC(kernel, num_samples=1, warmup_steps=0, disable_progbar=True)
            mcmc.run(x, y, batch_size)
            elapsed = seconds(lambda mcmc=mcmc: mcmc.extend(DRAWS), repeats=2)
            figures[f"{label}-{batch_size}_us"] = 1e6 * elapsed / (DRAWS * STEPS_PER_DRAW)
    return figures
