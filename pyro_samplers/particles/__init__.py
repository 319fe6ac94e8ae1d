"""Weighted particles, and the samplers that give them."""

from .importance import importance_sample
from .result import Estimate, Particles
from .sequential import smc

__all__ = ["Estimate", "Particles", "importance_sample", "smc"]
