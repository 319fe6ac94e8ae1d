"""Energy-based and score models: as targets, annealed, and trained by maximum likelihood."""

from .annealed import annealed_langevin
from .targets import EnergyModel, ScoreModel
from .training import TrainingDiverged, TrainingHistory, train_ebm

__all__ = [
    "EnergyModel",
    "ScoreModel",
    "TrainingDiverged",
    "TrainingHistory",
    "annealed_langevin",
    "train_ebm",
]
