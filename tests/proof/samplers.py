"""Every exact kernel and proposal, set up for a model with a positive ``scale`` and a real ``x``.

Those in ``DISCRETE`` are for a model that also has a count ``k``.
"""

from functools import partial

import pyro
import pyro.distributions as dist
import torch
import zuko

from pyro_samplers import (
    NUTS,
    SIR,
    Gibbs,
    Kernel,
    Langevin,
    MetropolisHastings,
    Rejection,
    Tempered,
    adaptive_rejection_sample,
)
from pyro_samplers.proposals import (
    Blocks,
    CrankNicolson,
    Enumerate,
    Fitted,
    Flow,
    Independent,
    IntegerWalk,
    Mixture,
    Prior,
    Proposal,
    RandomWalk,
)
from pyro_samplers.transitions import Metropolis
from pyro_samplers.transitions.reparameterised import ScaleMove


class Lopsided(Proposal):
    """Asymmetric, and on the sites' own scale."""

    def sample(self, current):
        return {name: fn.sample() for name, fn in self._around(current).items()}

    def log_prob(self, proposed, current):
        return sum(fn.log_prob(proposed[name]) for name, fn in self._around(current).items())

    def _around(self, current):
        return {
            "scale": dist.LogNormal(current["scale"].log() + 0.1, 0.5),
            "x": dist.Normal(current["x"] / 2, current["scale"]),
        }


class Stretches(Kernel):
    """The walk for heavy tails, by itself."""

    def transition(self, plan):
        centre, is_heavy = plan.example.new_tensor([[-0.2, 0.5], [1, 1]])
        return Metropolis(plan.density, ScaleMove(centre, is_heavy))


def guide(*args):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.8))
    pyro.sample("x", dist.StudentT(4.0, 0.3, 1.2 * scale))


def wide():
    return {"scale": dist.Exponential(0.8), "x": dist.Cauchy(0.5, 1.0)}


def small_flow(size):
    return zuko.flows.MAF(size, transforms=1, hidden_features=(4,))


def draw_count(sites):
    """From its exact conditional."""
    residuals = (sites["x"] - torch.arange(len(COUNTS)) / 2) / sites["scale"]
    return dist.Categorical(logits=COUNTS.log() - residuals.square() / 2).sample()


def metropolis(proposal):
    return partial(MetropolisHastings, proposal=proposal)


def tempered(kernel_class):
    return lambda model, **options: Tempered(kernel_class(model, **options), num_temperatures=3)


CONTINUOUS = {
    "Langevin": Langevin,
    "MALA": partial(Langevin, num_steps=1),
    "NUTS": NUTS,
    "NUTS-slice": partial(NUTS, use_multinomial_sampling=False, full_mass=False),
    "MetropolisHastings": MetropolisHastings,
    "RandomWalk": metropolis(RandomWalk()),
    "RandomWalk-Student": metropolis(RandomWalk(0.7, df=3)),
    "Fitted": metropolis(Fitted()),
    "CrankNicolson": metropolis(CrankNicolson()),
    "Independent": metropolis(wide()),
    "Independent-unconstrained": metropolis(Independent(dist.Laplace(0.0, 1.0), True)),
    "Prior": metropolis(Prior()),
    "Guide": metropolis(guide),
    "Proposal": metropolis(Lopsided()),
    "Flow": metropolis(Flow(small_flow)),
    "Blocks-Mixture": metropolis(Blocks({"x": Prior()}, Mixture([Fitted(), RandomWalk()], [1, 2]))),
    "Stretches": Stretches,
    "SIR": SIR,
    "SIR-Prior": partial(SIR, proposal=Prior(), num_candidates=2),
    "SIR-Guide": partial(SIR, proposal=guide, num_candidates=2),
    "Gibbs": partial(Gibbs, blocks={"x": Langevin, "scale": Fitted()}, scan="random"),
    "Gibbs-NUTS": partial(Gibbs, blocks={"x": partial(NUTS, max_tree_depth=2), "scale": Fitted()}),
    "Gibbs-envelope": partial(Gibbs, blocks={("scale", "x"): adaptive_rejection_sample}),
    "Rejection": Rejection,
    "Rejection-Prior": partial(Rejection, proposal=Prior()),
    "Tempered-Langevin": tempered(Langevin),
    "Tempered-MetropolisHastings": tempered(metropolis(Lopsided())),
}
DISCRETE = {
    "Langevin-sweeps": Langevin,
    "NUTS-sweeps": NUTS,
    "Enumerate": metropolis(Blocks({"k": Enumerate()})),
    "IntegerWalk": metropolis(Blocks({"k": IntegerWalk()})),
    "Gibbs-sweeps": Gibbs,
    "Gibbs-conditional": partial(Gibbs, blocks={"k": draw_count}),
    "Tempered-sweeps": tempered(SIR),
}
SAMPLERS = CONTINUOUS | DISCRETE

#: They run Python in each step, so neither compile nor suit vmap.
TORCH_ONLY = {"Gibbs-envelope"}
#: Their transitions take many evaluations, and forget their start sooner.
COSTLY = {
    name
    for name in SAMPLERS
    if name.startswith(("Tempered", "Rejection", "SIR", "Langevin", "NUTS"))
}
COSTLY |= {"Gibbs-sweeps", "Gibbs-conditional", "Gibbs-NUTS", *TORCH_ONLY}
COUNTS = torch.tensor([0.4, 0.3, 0.2, 0.1])


def prior(with_count):
    """Skewed, bounded, and with a scale that varies. Returns x."""
    scale = pyro.sample("scale", dist.Gamma(4.0, 4.0))
    shift = pyro.sample("k", dist.Categorical(COUNTS)) / 2 if with_count else 0.0
    return pyro.sample("x", dist.Normal(shift, scale))


def draw_prior(with_count, count):
    """The same, written apart from the model."""
    scale = dist.Gamma(4.0, 4.0).sample((count,))
    k = torch.multinomial(COUNTS, count, replacement=True) * with_count
    draws = {"scale": scale, "x": k / 2 + scale * torch.randn(count)}
    return draws | ({"k": k} if with_count else {})


def log_likelihood(x, trials, successes):
    """Binomial, with log odds 3x - 1."""
    logits = 3 * x - 1
    return successes * logits - trials * torch.nn.functional.softplus(logits)


def model(with_count, trials, successes):
    pyro.factor("data", log_likelihood(prior(with_count), trials, successes))


def simulate(with_count, trials, count):
    """Draws of the latents, and of the successes."""
    draws = draw_prior(with_count, count)
    return draws, dist.Binomial(trials, logits=3 * draws["x"] - 1).sample()
