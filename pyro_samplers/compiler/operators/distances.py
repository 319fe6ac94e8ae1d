"""Distances between two sets of points."""

from __future__ import annotations

import math
import operator
from typing import Any

from ..ir.arrays import Array, elementwise
from ..ir.elementary import power
from ..ir.nodes import Node, apply, equal, number, where
from ..trace.tape import NotCompilable
from .reductions import sum_, vector_norm
from .rules import rule


def _differences(x: Array, y: Array) -> Array:
    return elementwise(operator.sub, x.unsqueeze(-2), y.unsqueeze(-3))


@rule("_cdist_forward", "_euclidean_dist")
def cdist(x: Array, y: Array, order: float = 2, mode: Any = None) -> Array:
    return vector_norm(_differences(x, y), order, -1)


@rule("_cdist_backward")
def cdist_backward(grad: Array, x: Array, y: Array, order: float, distances: Array) -> Array:
    def slope(grad: Node, difference: Node, distance: Node) -> Node:
        size = power(abs(difference) / distance, number(order - 1))
        return where(equal(difference, 0.0), 0.0, grad * apply("copysign", size, difference))

    if not grad.size:
        return Array.dense(x.shape)
    if not 1 <= order < math.inf:
        raise NotCompilable(f"the gradient of cdist with p={order} has no native version")
    slopes = elementwise(slope, grad.unsqueeze(-1), _differences(x, y), distances.unsqueeze(-1))
    return sum_(slopes, -2)
