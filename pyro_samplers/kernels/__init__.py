"""The kernels that users hand to ``MCMC``."""

from .base import Kernel
from .gibbs import Gibbs
from .langevin import Langevin
from .metropolis_hastings import MetropolisHastings
from .nuts import NUTS
from .plain_langevin import PlainLangevin
from .plan import Plan
from .rejection import Rejection, RejectionError
from .sgld import SGLD
from .sir import SIR
from .tempered import Tempered

__all__ = [
    "NUTS",
    "SGLD",
    "SIR",
    "Gibbs",
    "Kernel",
    "Langevin",
    "MetropolisHastings",
    "Plan",
    "PlainLangevin",
    "Rejection",
    "RejectionError",
    "Tempered",
]
