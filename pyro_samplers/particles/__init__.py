"""Samplers that move many particles at once, and the weighted particles that they give."""

from .ancestral import ancestral_sample
from .importance import importance_sample
from .result import Estimate, Particles
from .sequential import smc

__all__ = ["Estimate", "Particles", "ancestral_sample", "importance_sample", "smc"]
