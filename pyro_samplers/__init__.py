"""Fast, trustworthy MCMC kernels for Pyro."""

from . import proposals
from .chains.slowness import SlowModelWarning
from .comparison import Comparison, compare
from .compiler.sources import note_sources
from .diagnostics.warning import SamplingWarning
from .driver.checkpoint import CheckpointError
from .driver.libraries import with_kernel
from .driver.mcmc import MCMC
from .energy import (
    EnergyModel,
    ScoreModel,
    TrainingDiverged,
    TrainingHistory,
    annealed_langevin,
    train_ebm,
)
from .export import to_arviz
from .kernels import (
    NUTS,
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
from .loops import SolverError, odeint, scan
from .particles import Estimate, Particles, ancestral_sample, importance_sample, smc
from .target import ModelError
from .univariate import InverseCDF, NotLogConcave, adaptive_rejection_sample

__all__ = [
    "MCMC",
    "NUTS",
    "SGLD",
    "SIR",
    "CheckpointError",
    "Comparison",
    "EnergyModel",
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
    "SlowModelWarning",
    "ScoreModel",
    "SolverError",
    "Tempered",
    "TrainingDiverged",
    "TrainingHistory",
    "adaptive_rejection_sample",
    "ancestral_sample",
    "annealed_langevin",
    "compare",
    "importance_sample",
    "odeint",
    "proposals",
    "scan",
    "smc",
    "to_arviz",
    "train_ebm",
    "with_kernel",
]

note_sources()
