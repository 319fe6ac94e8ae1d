"""Sums of exponentials, shifted by the largest term so that they cannot overflow."""

from __future__ import annotations

import math
import operator
from typing import Any

from ..ir.arrays import Array, elementwise, loop_axes
from ..ir.elementary import exp, log
from ..ir.mixtures import log_sum_exp
from ..ir.nodes import where
from .reductions import Dims, amax, axes_of, sum_
from .rules import rule


@rule("logsumexp")
def logsumexp(x: Array, dims: Dims, keepdim: bool = False) -> Array:
    axes = axes_of(x, dims)
    if len(axes) == 1 and 0 < x.shape[axis := min(axes)] and axis not in loop_axes(x.shape):
        result = elementwise(log_sum_exp, *[x.narrow(axis, i, 1) for i in range(x.shape[axis])])
    else:
        peak = elementwise(lambda m: where(abs(m) < math.inf, m, 0.0), amax(x, dims, True))
        mass = sum_(elementwise(lambda x, m: exp(x - m), x, peak), dims, True)
        result = elementwise(lambda m, mass: m + log(mass), peak, mass)
    return result if keepdim else result.permute([a for a in range(x.ndim) if a not in axes])


@rule("_softmax")
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    exponentials = elementwise(lambda x, m: exp(x - m), x, amax(x, dim, True))
    return elementwise(
        lambda e, mass: e * (1.0 / mass), exponentials, sum_(exponentials, dim, True)
    )


@rule("_log_softmax")
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = elementwise(operator.sub, x, amax(x, dim, True))
    log_mass = elementwise(log, sum_(elementwise(exp, shifted), dim, True))
    return elementwise(operator.sub, shifted, log_mass)


@rule("_softmax_backward_data")
def softmax_backward(grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    inner = sum_(elementwise(operator.mul, grad, y), dim, True)
    return elementwise(lambda grad, y, inner: y * (grad - inner), grad, y, inner)


@rule("_log_softmax_backward_data")
def log_softmax_backward(grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    return elementwise(lambda grad, y, mass: grad - exp(y) * mass, grad, y, sum_(grad, dim, True))
