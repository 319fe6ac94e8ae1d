"""A Pyro model or a potential function as the log density of one flat, unconstrained vector."""

from .base import Evaluation, Target
from .errors import ModelError
from .layout import Layout
from .model import ModelTarget
from .potential import PotentialTarget
from .program import PYRO_LOCK

__all__ = [
    "PYRO_LOCK",
    "Evaluation",
    "Layout",
    "ModelError",
    "ModelTarget",
    "PotentialTarget",
    "Target",
]
