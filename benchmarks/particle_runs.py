"""``importance_sample`` beside Pyro's ``Importance``, and ``smc``."""

import warnings

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Importance
from torch import Tensor

from benchmarks import evidence
from benchmarks.overheads import schools
from benchmarks.plan import Job
from benchmarks.timing import Figures, seconds
from pyro_samplers import SamplingWarning, importance_sample, smc
from pyro_samplers.proposals import Prior

OUR_PARTICLES, PYRO_PARTICLES = 1_000_000, 500


def importance(job: Job) -> Figures:
    """Particles per second, set-up included, from the prior as Pyro's are and from the fit."""
    model, args = schools()
    pyro.set_rng_seed(job.seed)
    warnings.simplefilter("ignore", SamplingWarning)

    def ours(proposal: Prior | None) -> float:
        def run() -> None:
            importance_sample(model, *args, num_particles=OUR_PARTICLES, proposal=proposal)

        return OUR_PARTICLES / seconds(run)

    figures = {"prior_cold_per_s": ours(Prior()), "prior_warm_per_s": ours(Prior())}
    figures["fitted_per_s"] = ours(None)
    with pyro.validation_enabled(False):
        theirs = seconds(lambda: Importance(model, num_samples=PYRO_PARTICLES).run(*args), 3)
    figures["pyro_per_s"] = PYRO_PARTICLES / theirs
    return figures | {"cold_ratio": figures["prior_cold_per_s"] / figures["pyro_per_s"]}


def linear_model(x: Tensor, y: Tensor, has_counts: bool) -> None:
    slopes = pyro.sample("b", dist.Normal(x.new_zeros(x.shape[1]), evidence.PRIOR_SD).to_event(1))
    noise = dist.Poisson((x @ slopes).exp()) if has_counts else dist.Normal(x @ slopes, 1.0)
    pyro.sample("y", noise.to_event(1), obs=y)


def tempered(job: Job) -> Figures:
    """``smc-few`` has an eighth of the particles, so that its error is nearer the peers'."""
    x, y = map(torch.from_numpy, evidence.regression(job))
    count = evidence.PARTICLES // (8 if job.sampler == "smc-few" else 1)

    def log_evidence(seed: int) -> float:
        pyro.set_rng_seed(seed)
        return smc(linear_model, x, y, evidence.has_counts(job), num_particles=count).log_evidence

    return evidence.cost_of_evidence(job, log_evidence)
