"""A backward pass in which zero times anything is zero, even times NaN or infinity.

Autograd multiplies by zero where a value has no effect: in the branch that ``torch.where`` does not
take, in a masked row, and behind a zero in the data. The other factor is often not finite there.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .dispatch import DispatchMode

_MATRIX_PRODUCTS = {"mm", "mv", "dot", "bmm"}


class StrongZeros(DispatchMode):
    """A mode around ``torch.autograd.grad`` in which zero times anything is zero.

    A gradient that was finite stays as it was.
    """

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = operator.overloadpacket.__name__.removesuffix("_")
        if name in _MATRIX_PRODUCTS:
            args = [torch.where(x.isfinite(), x, 0.0) if _has_floats(x) else x for x in args]
        result = operator(*args, **kwargs or {})
        # A fused backward operator multiplies too, unless it only lays the gradient out anew.
        # So does the exponential of a sum of logarithms.
        is_fused = "_backward" in name and _has_floats(result) and result.shape == args[0].shape
        if is_fused or (name in ("mul", "div", "exp") and _has_floats(result)):
            result.masked_fill_(result.isnan(), 0.0)
        return result


def _has_floats(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and value.is_floating_point()
