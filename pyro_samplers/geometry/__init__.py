"""The shape of a posterior: metrics, how to fit one to draws, and changes of coordinates."""

from .fit import Fit, fit_metric
from .metric import Dense, Diagonal, LowRank, Metric, as_numpy, as_torch, identity_like, unit_metric
from .transform import Transform

__all__ = [
    "Dense",
    "Diagonal",
    "Fit",
    "LowRank",
    "Metric",
    "Transform",
    "as_numpy",
    "as_torch",
    "fit_metric",
    "identity_like",
    "unit_metric",
]
