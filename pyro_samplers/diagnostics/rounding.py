"""Notices draws that crowd an edge of their support, closer to it than their floats resolve."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from ..chains.history import History
from ..target import ModelTarget, Target, listed

_TOLERATED_SHARE = 0.002
_LEAST_DRAWS_THERE = 4
_ROUNDINGS = 8  # a draw within so many is at the edge


def rounding_warnings(target: Target, histories: Sequence[History], count: int) -> list[str]:
    if not isinstance(target, ModelTarget):
        return []
    crowding = []
    for name, bijection in target.bijections.items():
        if not any(rates := bijection.edge_rates) or name in target.piled_sites:
            continue
        watched = histories[0].sites == name
        draws = np.concatenate([history.positions(count)[:, watched] for history in histories])
        limit = -math.log(_ROUNDINGS * torch.finfo(target.unconstrained.dtypes[name]).eps)
        there = np.maximum(-rates[0] * draws, rates[1] * draws) > limit
        if there.sum() >= max(_TOLERATED_SHARE * there.size, _LEAST_DRAWS_THERE):
            crowding.append(name)
    if not crowding:
        return []
    return [
        f"Draws of {listed(crowding)} lie within rounding of an edge of the support, so the mass "
        "beyond them may be lost. Use float64, or sample on an unbounded scale and transform."
    ]
