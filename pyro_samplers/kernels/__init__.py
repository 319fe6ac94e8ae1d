"""The kernels that users hand to ``MCMC``."""

from .base import Kernel
from .langevin import Langevin
from .metropolis_hastings import MetropolisHastings
from .plain_langevin import PlainLangevin
from .plan import Plan
from .sgld import SGLD
from .sir import SIR

__all__ = ["SGLD", "SIR", "Kernel", "Langevin", "MetropolisHastings", "Plan", "PlainLangevin"]
