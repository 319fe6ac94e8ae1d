"""A normalising flow as the proposal, for blobs too far apart for local moves.

Warm-up trains the flow on the chain's own draws. It is never quite right, and the
Metropolis-Hastings test makes up for that. This example needs zuko.
"""

import pyro
import zuko
from torch import nn

from models.generative.common import blobs
from pyro_samplers import MCMC, MetropolisHastings
from pyro_samplers.proposals import BaseProposal, Flow

SPREAD = 0.25


def model() -> None:
    pyro.sample("x", blobs(SPREAD))


def splines(size: int) -> nn.Module:
    return zuko.flows.NSF(size, transforms=1, hidden_features=(16,))


def sample(proposal: BaseProposal | None = None) -> MCMC:
    """With no thinning, so that each draw is one proposal and its test."""
    kernel = MetropolisHastings(model, proposal=proposal or Flow(splines), thinning=1)
    mcmc = MCMC(kernel, num_samples=4000, warmup_steps=300, disable_progbar=True)
    mcmc.run()
    return mcmc
