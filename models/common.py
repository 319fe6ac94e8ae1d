"""What the examples share: the type of a known answer, and quadrature to compute one."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import softmax
from torch import Tensor


class Moments(NamedTuple):
    """The posterior mean and standard deviation of a site, each in the site's shape."""

    mean: np.ndarray | float
    sd: np.ndarray | float


Answer = dict[str, Moments]


def tensors(*arrays: ArrayLike) -> tuple[Tensor, ...]:
    """Convert to the default dtype, so that an example runs in float32 and in float64."""
    return tuple(torch.tensor(array, dtype=torch.get_default_dtype()) for array in arrays)


def grid(*ranges: tuple[float, float], points: int = 200) -> tuple[np.ndarray, ...]:
    """Cell midpoints of a regular grid, as one flat array for each coordinate."""
    axes = [low + (high - low) * (np.arange(points) + 0.5) / points for low, high in ranges]
    return tuple(coordinate.ravel() for coordinate in np.meshgrid(*axes))


def integrate(
    log_density: np.ndarray, mean: np.ndarray, variance: np.ndarray | float = 0.0
) -> Moments:
    """Moments of a quantity, from its mean and variance given each point of a grid."""
    weights = softmax(log_density)
    overall_mean = weights @ mean
    return Moments(overall_mean, np.sqrt(weights @ (variance + (mean - overall_mean) ** 2)))
