"""The mathematics of each sampler, as pure torch functions. It knows nothing of Pyro.

``ZERO`` and ``ONE`` are ``scalar(0)`` and ``scalar(1)``, for the counts in ``Stats``.
"""

from .compose import Composition, RandomScan, step_batch
from .ghmc import GeneralisedHMC
from .gibbs import Conditional, WithinGibbs
from .mala import MALA
from .metropolis import Metropolis
from .moves import Block, CrankNicolsonMove, CustomMove, Move, WalkMove
from .nuts import NoUTurn
from .resampling import Interleaved, Resampling
from .state import (
    ONE,
    ZERO,
    Density,
    State,
    Stats,
    Transition,
    acceptance_of,
    choose,
    scalar,
    select,
)
from .step_size import StepSize
from .unadjusted import UnadjustedLangevin

__all__ = [
    "MALA",
    "ONE",
    "ZERO",
    "acceptance_of",
    "choose",
    "select",
    "Block",
    "Conditional",
    "CrankNicolsonMove",
    "Composition",
    "Density",
    "CustomMove",
    "Interleaved",
    "GeneralisedHMC",
    "Metropolis",
    "Move",
    "NoUTurn",
    "Resampling",
    "State",
    "Stats",
    "StepSize",
    "RandomScan",
    "Transition",
    "UnadjustedLangevin",
    "WalkMove",
    "WithinGibbs",
    "scalar",
    "step_batch",
]
