"""Loops for models, which compile once however many passes they make."""

from .ode import SolverError, odeint
from .scanning import scan

__all__ = ["SolverError", "odeint", "scan"]
