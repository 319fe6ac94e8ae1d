"""Cheaper gradients than torch's own, put in place while a function is recorded."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("pyro_samplers", "FRAGMENT")
_library.define("cholesky_backward(Tensor grad, Tensor lower) -> Tensor")


def _cholesky_backward(grad: Tensor, lower: Tensor) -> Tensor:
    product = lower.mT @ grad.tril()
    middle = torch.linalg.solve_triangular(
        lower.mT, product.tril() + product.tril(-1).mT, upper=True
    )
    return (
        0.5 * torch.linalg.solve_triangular(lower, middle, upper=False, left=False)
    ).contiguous()


_library.impl("cholesky_backward", _cholesky_backward, "CPU")


class _Factor(torch.autograd.Function):
    """Ties a finished Cholesky factor to its matrix, with a gradient that is one operator."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, lower: Tensor) -> Tensor:
        lower = lower.clone(memory_format=torch.contiguous_format)
        ctx.save_for_backward(lower)
        return lower

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # the operator has no gradient of its own
            return _cholesky_backward(grad, *ctx.saved_tensors), None
        return torch.ops.pyro_samplers.cholesky_backward(grad, *ctx.saved_tensors), None


def substitute(function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    """The result of a call, perhaps with another gradient."""
    if function is not torch.linalg.cholesky and function is not torch.linalg.cholesky_ex:
        return result
    if kwargs or not args[0].requires_grad or torch._C._are_functorch_transforms_active():
        return result
    if isinstance(result, Tensor):
        return _Factor.apply(args[0], result.detach())
    return type(result)((_Factor.apply(args[0], result.L.detach()), result.info))
