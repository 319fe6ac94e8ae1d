"""Finds coordinates with polynomial tails, where steps of any one length stall, and adds a walk."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from torch import Tensor

from ..geometry import Fit
from ..transitions import Density, Metropolis, Transition
from ..transitions.reparameterised import Interweaving, ScaleMove

# Distances are in median absolute deviations, of which a Gaussian's draws reach about 4.5.
_SUSPECT_REACH = 5.0
_SUSPECT_POWER = 4.0  # at the farthest draw the density falls as distance^-power
# How far the log density may fall from one distance to the next: far out, as a Student-t's does
# with 4 degrees of freedom. The logarithm of a scale that may be near zero passes the first.
# It must fail, as a stretch would take it to where many a model's arithmetic breaks down.
_DISTANCES, _HEAVY_FALLS = (8.0, 16.0, 48.0, 192.0), (3.3, 5.4, 6.9)
_MOST_PROBED = 128


def with_stretches(
    transition: Transition, density: Density, fit: Fit, position: Tensor
) -> Transition:
    """``position`` gives the coordinates that the fit lacks. With light tails nothing is added."""
    centre = np.median(fit.positions, axis=0)
    distances = np.abs(fit.positions - centre)
    farthest, spread = distances.argmax(0), np.median(distances, axis=0)
    at_farthest = farthest, np.arange(len(centre))
    reach = distances[at_farthest] / np.where(spread > 0, spread, np.inf)
    power = np.abs(distances[at_farthest] * fit.gradients[at_farthest])
    is_suspect = (reach > _SUSPECT_REACH) & (power < _SUSPECT_POWER)

    def whole(part: np.ndarray, rest: Tensor = position) -> Tensor:
        filled = rest.numpy(force=True).copy()
        filled[slice(None) if fit.columns is None else fit.columns] = part
        return position.new_tensor(filled)

    def falls_slowly(column: int, unit: float) -> bool:
        """On the line through the column's farthest draw, and no further out than it must."""
        point = fit.positions[farthest[column]].copy()

        def height(distance: float) -> float:
            point[column] = centre[column] + distance * unit
            return float(density(whole(point)).log_density)

        falls = (near - far for near, far in pairwise(map(height, _DISTANCES)))
        return all(fall < most for fall, most in zip(falls, _HEAVY_FALLS, strict=True))

    def is_heavy(column: int) -> bool:
        return falls_slowly(column, spread[column]) or falls_slowly(column, -spread[column])

    widest = [column for column in np.argsort(-reach)[:_MOST_PROBED] if reach[column]]
    if not any(is_heavy(column) for column in widest if is_suspect[column]):
        return transition
    heavy = np.zeros(len(centre))
    heavy[widest] = [is_heavy(column) for column in widest]  # even those whose draws stayed near
    move = ScaleMove(whole(centre), whole(heavy, position * 0))
    return Interweaving(transition, Metropolis(density, move))
