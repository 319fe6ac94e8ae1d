"""A Pyro model or a potential function as the log density of one flat, unconstrained vector."""

from ..options import listed
from .base import Evaluation, Target
from .constraints.supports import declared_support
from .density import distribution_log_density
from .discrete.enumeration import SumsOut
from .discrete.lattice import Lattice
from .errors import FAILED_EVALUATION, ModelError
from .layout import Layout, Sites, as_tensor
from .model import ModelTarget
from .potential import PotentialTarget
from .program import PYRO_LOCK, isolated

__all__ = [
    "FAILED_EVALUATION",
    "PYRO_LOCK",
    "Evaluation",
    "Lattice",
    "Layout",
    "ModelError",
    "ModelTarget",
    "PotentialTarget",
    "Sites",
    "SumsOut",
    "Target",
    "as_tensor",
    "declared_support",
    "distribution_log_density",
    "isolated",
    "listed",
]
