"""The mathematics of each sampler, as pure torch functions. It knows nothing of Pyro."""

from .batch import step_batch
from .compose import Cycle, Switch
from .langevin import KineticLangevin
from .mala import MALA
from .metropolis import Metropolis
from .moves import Block, CrankNicolsonMove, ForeignMove, Move, WalkMove
from .nuts import NoUTurn
from .resampling import Interleaved, Resampling
from .state import Density, State, Stats, Transition, adapt, responds, scalar
from .step_size import StepSize
from .unadjusted import UnadjustedLangevin
from .within import Conditional, Within

__all__ = [
    "MALA",
    "Block",
    "Conditional",
    "CrankNicolsonMove",
    "Cycle",
    "Density",
    "ForeignMove",
    "Interleaved",
    "KineticLangevin",
    "Metropolis",
    "Move",
    "NoUTurn",
    "Resampling",
    "State",
    "Stats",
    "StepSize",
    "Switch",
    "Transition",
    "UnadjustedLangevin",
    "WalkMove",
    "Within",
    "adapt",
    "responds",
    "scalar",
    "step_batch",
]
