"""The shape of a posterior: metrics, how to fit one to draws, and changes of coordinates."""

from .coordinates import Coordinates, learn_coordinates
from .fit import Fit, fit_metric
from .location_scale import LocationScale
from .metric import (
    Dense,
    Diagonal,
    LowRank,
    Metric,
    Sparse,
    as_numpy,
    as_torch,
    identity_like,
    unit_metric,
)
from .transform import Image, LearnedTransform, Transform

__all__ = [
    "Coordinates",
    "Dense",
    "Diagonal",
    "Fit",
    "Image",
    "LearnedTransform",
    "LocationScale",
    "LowRank",
    "Metric",
    "Sparse",
    "Transform",
    "as_numpy",
    "as_torch",
    "fit_metric",
    "identity_like",
    "learn_coordinates",
    "unit_metric",
]
