"""Element-wise operators, as formulas on nodes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from ..ir.arrays import Array, elementwise
from ..ir.elementary import (
    cos,
    exp,
    expm1,
    floor,
    libm,
    log,
    log1p,
    log_add_exp,
    power,
    sigmoid,
    sin,
    softplus,
    special,
    sqrt,
    tanh,
)
from ..ir.gamma import digamma, lgamma, trigamma
from ..ir.nodes import Node, apply, equal, is_nan, maximum, minimum, truth, unequal, where
from ..trace.tape import NotCompilable
from .reductions import reduce_loss
from .rules import rule

INF = math.inf


def _sign(x: Node) -> Node:
    return (x > 0.0) - (x < 0.0)


def _signs_differ(x: Node, y: Node) -> Node:
    return unequal(x, 0.0) & unequal(x < 0.0, y < 0.0)


def _remainder(x: Node, y: Node) -> Node:
    rest = libm("fmod", x, y)
    return where(_signs_differ(rest, y), rest + y, rest)


def _floor_divide(x: Node, y: Node) -> Node:
    rest = libm("fmod", x, y)
    quotient = apply("rint", apply("div", x - rest, y)) - _signs_differ(rest, y)
    return where(equal(y, 0.0), x / y, quotient)


def _times_log(x: Node, y: Node, logarithm: Node) -> Node:
    return where(equal(x, 0.0) & ~is_nan(y), 0.0, x * logarithm)


FORMULAS: dict[str, Callable[..., Any]] = {
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1.0 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1.0 / sqrt(x),
    "pow": power,
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": log_add_exp,
    "xlogy": lambda x, y: _times_log(x, y, log(y)),
    "special_xlog1py": lambda x, y: _times_log(x, y, log1p(y)),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1.0 - y) * y,
    "sin": sin,
    "cos": cos,
    "tanh": tanh,
    "tanh_backward": lambda grad, y: grad * (1.0 - y * y),
    "log_sigmoid_backward": lambda grad, x, _: grad * sigmoid(-x),
    "softplus": lambda x, beta=1.0, threshold=20.0: where(
        x * beta > threshold, x, softplus(x * beta) / beta
    ),
    "softplus_backward": lambda grad, x, beta, threshold: where(
        x * beta > threshold, grad, grad * sigmoid(x * beta)
    ),
    "relu": lambda x: maximum(x, 0.0),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0.0, grad),
    "softshrink_backward": lambda grad, x, width: where(abs(x) <= width, 0.0, grad),
    "lgamma": lgamma,
    "digamma": digamma,
    "sign": _sign,
    "sgn": _sign,
    "floor": floor,
    "ceil": partial(apply, "ceil"),
    "trunc": partial(apply, "trunc"),
    "copysign": partial(apply, "copysign"),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda x, y: where((x < y) | is_nan(x), y, x),
    "fmin": lambda x, y: where((x > y) | is_nan(x), y, x),
    "clamp_min": maximum,
    "clamp_max": minimum,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda x, y, z, value=1.0: x + value * y * z,
    "addcdiv": lambda x, y, z, value=1.0: x + value * y / z,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": equal,
    "ne": unequal,
    "isnan": is_nan,
    "isinf": lambda x: equal(abs(x), INF),
    "isposinf": lambda x: equal(x, INF),
    "isneginf": lambda x: equal(x, -INF),
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "logical_xor": lambda x, y: unequal(truth(x), truth(y)),
}
for _name in "tan asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc hypot fmod".split():
    FORMULAS[_name] = partial(libm, _name)
for _name in "i1 i0e i1e erfcx ndtri log_ndtr".split():
    FORMULAS[f"special_{_name}"] = partial(special, _name)
for _name in "i0 erfinv igamma igammac".split():
    FORMULAS[_name] = partial(special, _name.replace("igamma", "gammainc"))


def _on_arrays(formula: Callable[..., Any], *args: Any, **options: Any) -> Array:
    return elementwise(partial(formula, **options), *args)


for _name, _formula in FORMULAS.items():
    rule(_name)(partial(_on_arrays, _formula))


def _bitwise(formula: Callable[..., Any], *args: Any) -> Array:
    if not all(arg.is_truth if isinstance(arg, Array) else isinstance(arg, bool) for arg in args):
        raise NotCompilable("it does bitwise arithmetic on integers")
    return elementwise(formula, *args)


for _name in ("and", "or", "not", "xor"):
    rule(f"bitwise_{_name}")(partial(_bitwise, FORMULAS[f"logical_{_name}"]))


@rule("add")
def add(left: Any, right: Any, alpha: float = 1) -> Array:
    # Autograd adds up one mostly-zero tensor for each slice that was taken. Touching only what
    # is not zero keeps a Python loop over the elements of a tensor linear in its length.
    left, right = Array.of(left), Array.of(right)
    if alpha == 1 and left.shape == right.shape != () and left.is_dense and right.is_dense:
        for dense, sparse in ((left, right), (right, left)):
            if sparse.storage.is_sparse:
                result = dense.clone()
                for window, piece in sparse.storage.pieces.items():
                    result.storage.write(window, dense.storage.read(window) + piece)
                return result
    return elementwise(lambda x, y: x + y * alpha, left, right)


@rule("sub")
def sub(left: Any, right: Any, alpha: float = 1) -> Array:
    return elementwise(lambda x, y: x - y * alpha, left, right)


@rule("rsub")
def rsub(left: Any, right: Any, alpha: float = 1) -> Array:
    return sub(right, left, alpha)


@rule("div")
def div(left: Any, right: Any, rounding_mode: str | None = None) -> Array:
    formulas: dict[str | None, Callable[..., Node]] = {
        None: operator.truediv,
        "floor": _floor_divide,
        "trunc": lambda x, y: apply("trunc", apply("div", x, y)),
    }
    return elementwise(formulas[rounding_mode], left, right)


@rule("round")
def round_(x: Array, decimals: int = 0) -> Array:
    scale = 10.0**decimals
    return elementwise(lambda x: apply("div", apply("rint", x * scale), scale), x)


@rule("clamp")
def clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    x = x if low is None else elementwise(maximum, x, low)
    return x if high is None else elementwise(minimum, x, high)


@rule("logit")
def logit(x: Array, eps: float | None = None) -> Array:
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return elementwise(lambda x: log(x / (1.0 - x)), x)


@rule("log_sigmoid_forward")
def log_sigmoid(x: Array) -> list[Array]:
    value = elementwise(lambda x: -softplus(-x), x)
    return [value, value]  # the second is scratch space for the gradient, which has no use here


@rule("polygamma")
def polygamma(order: int, x: Array) -> Array:
    if order > 1:
        raise NotCompilable("polygamma of an order above 1 has no native version")
    return elementwise((digamma, trigamma)[order], x)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    logits: Array, target: Array, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Array:
    def loss(x: Node, y: Node, weight: Node, pos_weight: Node) -> Node:
        boost = 1.0 if pos_weight.detail == 1.0 else (pos_weight - 1.0) * y + 1.0
        return weight * ((1.0 - y) * x + boost * softplus(-x))

    weights = [1.0 if value is None else value for value in (weight, pos_weight)]
    return reduce_loss(elementwise(loss, logits, target, *weights), reduction)
