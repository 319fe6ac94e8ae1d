"""Fast, trustworthy MCMC kernels for Pyro."""

from . import proposals
from .ancestral import ancestral_sample
from .checkpoint import CheckpointError
from .comparison import Comparison, compare
from .export import to_arviz
from .health import SamplingWarning
from .kernels import (
    SGLD,
    SIR,
    Gibbs,
    Kernel,
    Langevin,
    MetropolisHastings,
    PlainLangevin,
    Rejection,
    RejectionError,
    Tempered,
)
from .mcmc import MCMC
from .particles import Estimate, Particles, importance_sample, smc
from .target import ModelError
from .univariate import InverseCDF, NotLogConcave, adaptive_rejection_sample

__all__ = [
    "MCMC",
    "SGLD",
    "SIR",
    "CheckpointError",
    "Comparison",
    "Estimate",
    "Gibbs",
    "InverseCDF",
    "Kernel",
    "Langevin",
    "MetropolisHastings",
    "ModelError",
    "NotLogConcave",
    "Particles",
    "PlainLangevin",
    "Rejection",
    "RejectionError",
    "SamplingWarning",
    "Tempered",
    "adaptive_rejection_sample",
    "ancestral_sample",
    "compare",
    "importance_sample",
    "proposals",
    "smc",
    "to_arviz",
]
