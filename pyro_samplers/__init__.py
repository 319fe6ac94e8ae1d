"""Fast, trustworthy MCMC kernels for Pyro."""

from . import proposals
from .ancestral import ancestral_sample
from .export import to_arviz
from .health import SamplingWarning
from .kernels import SIR, Kernel, Langevin, MetropolisHastings, PlainLangevin
from .mcmc import MCMC
from .target import ModelError

__all__ = [
    "MCMC",
    "SIR",
    "Kernel",
    "Langevin",
    "MetropolisHastings",
    "ModelError",
    "PlainLangevin",
    "SamplingWarning",
    "ancestral_sample",
    "proposals",
    "to_arviz",
]
