"""Energy-based and score models: as targets, annealed, and trained by maximum likelihood."""

from .annealed import annealed_langevin
from .history import TrainingDiverged, TrainingHistory
from .targets import EnergyModel, ScoreModel
from .training import train_ebm

__all__ = [
    "EnergyModel",
    "ScoreModel",
    "TrainingDiverged",
    "TrainingHistory",
    "annealed_langevin",
    "train_ebm",
]
