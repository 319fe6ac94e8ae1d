"""Model evaluations for each effective draw, with a flow and with the fitted Student-t."""

import pyro
import pyro.distributions as dist
import torch

from benchmarks.plan import Job
from benchmarks.timing import Figures, seconds
from models import banana
from pyro_samplers import MCMC, MetropolisHastings
from pyro_samplers.proposals import Fitted, Flow, Independent

CENTRES = torch.tensor([[-3.0, -3.0], [-3.0, 3.0], [3.0, -3.0], [3.0, 3.0]])
WEIGHTS, WIDTH = torch.tensor([0.1, 0.2, 0.3, 0.4]), 0.6
_DF = 25.0


def four_modes() -> None:
    modes = dist.Normal(CENTRES, WIDTH).to_event(1)
    pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(WEIGHTS), modes))


def spanning_student() -> Independent:
    """With the mean and covariance of all four modes. `Fitted` sees only the chain's own."""
    covariance = CENTRES.T.cov(correction=0, aweights=WEIGHTS) + WIDTH**2 * torch.eye(2)
    factor = torch.linalg.cholesky(covariance * (_DF - 2) / _DF)
    return Independent(dist.MultivariateStudentT(_DF, WEIGHTS @ CENTRES, factor))


MODELS = {"banana": banana.model, "four_modes": four_modes}


def evaluations_per_effective_draw(mcmc: MCMC) -> float:
    """After warm-up, by the smallest bulk ESS."""
    import arviz

    draws = {name: x.numpy() for name, x in mcmc.get_samples(group_by_chain=True).items()}
    ess = min(float(x.min()) for x in arviz.ess(arviz.convert_to_dataset(draws)).values())
    chains = mcmc.diagnostics()["sample stats"].values()
    return sum(int(stats["n_steps"].sum()) for stats in chains) / ess


def flow_proposal(job: Job) -> Figures:
    """The flow has one chain, for the time its training takes. The others have 16."""

    def measure(name: str, proposal: object, chains: int) -> Figures:
        pyro.set_rng_seed(job.seed)
        kernel = MetropolisHastings(MODELS[job.posterior], proposal=proposal, thinning=1)
        mcmc = MCMC(kernel, 20_000, job.draws, num_chains=chains, disable_progbar=True)
        return {f"{name}_s": seconds(mcmc.run), name: evaluations_per_effective_draw(mcmc)}

    figures = measure("flow", Flow(), 1) | measure("fitted", Fitted(), 16)
    if job.posterior == "four_modes":
        figures |= measure("spanning", spanning_student(), 16)
    return figures | {"ratio": figures.get("spanning", figures["fitted"]) / figures["flow"]}
