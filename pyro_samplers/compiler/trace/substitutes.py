"""Torch functions that are replaced while recording, for a gradient that compiles or is cheaper."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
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
    """A finished Cholesky factor tied to its matrix, with a gradient that is one operator."""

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


def _cholesky(function: Any, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    if kwargs or not args[0].requires_grad or torch._C._are_functorch_transforms_active():
        return result
    if isinstance(result, Tensor):
        return _Factor.apply(args[0], result.detach())
    return type(result)((_Factor.apply(args[0], result.L.detach()), result.info))


def _conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """A convolution in one dimension, as a product with sliding windows."""
    stride, padding, dilation = (
        x[0] if isinstance(x, tuple | list) else x for x in (stride, padding, dilation)
    )
    reach = dilation * (weight.shape[-1] - 1)
    margins = {"valid": (0, 0), "same": (reach // 2, reach - reach // 2)}
    padded = F.pad(input, margins.get(padding, (padding, padding)))
    windows = padded.unfold(-1, reach + 1, stride)[..., ::dilation].unflatten(-3, (groups, -1))
    sums = torch.einsum("...gctk,gock->...got", windows, weight.unflatten(0, (groups, -1)))
    return sums.flatten(-3, -2) + (0 if bias is None else bias[:, None])


def _product(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A product, in which a sparse matrix that is data becomes a gather and a scatter-add."""
    is_sparse = [isinstance(x, Tensor) and x.layout in _SPARSE and x.dim() == 2 for x in args]
    if kwargs or is_sparse not in ([True, False], [False, True]):
        return function(*args, **kwargs)
    matrix, dense = args if is_sparse[0] else args[::-1]
    axis = -min(dense.dim(), 2) if is_sparse[0] else -1
    if matrix.dense_dim() or not dense.dim() or dense.shape[axis] != matrix.shape[is_sparse[0]]:
        return function(*args)
    entries = matrix.to_sparse_coo().coalesce()
    rows, places = entries.indices() if is_sparse[0] else entries.indices().flip(0)
    terms = dense.movedim(axis, -1)[..., places] * entries.values()
    zeros = terms.new_zeros((*terms.shape[:-1], matrix.shape[is_sparse[1]]))
    return zeros.index_add(-1, rows, terms).movedim(-1, axis)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A comparison with each class, where torch would take the extreme indices into Python."""
    if num_classes < 1 or tensor.dtype != torch.int64:
        return F.one_hot(tensor, num_classes)
    classes = torch.arange(num_classes, device=tensor.device)
    return (classes.gather(0, tensor.reshape(-1)).view(*tensor.shape, 1) == classes).long()


_SPARSE = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_PRODUCTS = [getattr(owner, name) for owner in (torch, Tensor) for name in ("mm", "mv", "matmul")]

SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **{f: partial(_product, f) for f in (*_PRODUCTS, torch.sparse.mm)},
    torch.conv1d: _conv1d,
    F.one_hot: _one_hot,
    # A guard is then on the truth or the whole number, which comes again, and not on the float.
    Tensor.__bool__: lambda x: bool(x != 0 if x.is_floating_point() else x),
    Tensor.__int__: lambda x: int(x.trunc() if x.is_floating_point() else x),
    torch.linalg.cholesky: partial(_cholesky, torch.linalg.cholesky),
    torch.linalg.cholesky_ex: partial(_cholesky, torch.linalg.cholesky_ex),
}
