"""The regularised incomplete gamma functions, with the derivative by the shape that torch lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_STEP = 1e-3  # relative to the scale on which the function changes with its shape
_WEIGHTS = {-2: 1 / 12, -1: -2 / 3, 1: 2 / 3, 2: -1 / 12}  # of a central difference of fourth order


class _ByShape(torch.autograd.Function):
    """A finished value of ``function(shape, x)``, tied to its shape."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, shape: Tensor, x: Tensor, function: Any) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])
        ctx.function = inputs[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        shape, x = (each.detach().double() for each in ctx.saved_tensors)
        step = _STEP * shape.minimum(shape.sqrt())
        rise = sum(weight * ctx.function(shape + k * step, x) for k, weight in _WEIGHTS.items())
        return grad, (grad * rise / step).sum_to_size(shape.shape), None, None


def with_shape_gradient(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """One of torch's incomplete gamma functions, made differentiable in both arguments."""

    def differentiable(input: Tensor, other: Tensor, **out: Tensor) -> Tensor:
        if out or not input.requires_grad:
            return function(input, other, **out)
        return _ByShape.apply(function(input.detach(), other), input, other.detach(), function)

    return differentiable
