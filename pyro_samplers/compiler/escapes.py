"""The ways in which a value leaves torch without passing the dispatcher.

A recording would silently freeze such a value.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .substitutes import SUBSTITUTES

_READERS = {
    getattr(Tensor, name)
    for name in (
        *("numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "storage", "apply_", "map_"),
        *("__float__", "__int__", "__complex__", "__deepcopy__", "__reduce_ex__"),
        "untyped_storage",
    )
}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_SPLITTERS = {torch.tensor_split, Tensor.tensor_split}
_INDEXERS = {Tensor.__getitem__, Tensor.__setitem__}


class EscapeWatch(TorchFunctionMode):
    def __init__(self, varies: Callable[[Any], bool], fail: Callable[[str], None]) -> None:
        super().__init__()
        self._varies, self._fail = varies, fail

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _READERS:
            if self._varies(args[0]):
                self._fail(f"it takes a varying value out of torch by {function.__name__}")
        elif function in _SPLITTERS and self._varies([*args[1:], *kwargs.values()]):
            self._fail("it splits a tensor at positions that vary")
        elif function in _CONSTRUCTORS:
            self._check_lists([*args, *kwargs.values()])
        elif function in _INDEXERS and isinstance(args[1], list | tuple):
            self._check_lists(args[1] if isinstance(args[1], tuple) else [args[1]])
        if function is Tensor.__getitem__ and self._varies(args[1]):
            args = _without_scalar_indices(args[0], args[1], self._varies)
        elif function is Tensor.__setitem__ and _is_flag(args[1]) and self._varies(args[1]):
            args = args[0][None], args[1][None], args[2]  # torch would branch on it
        elif function in SUBSTITUTES and self._varies([*args, *kwargs.values()]):
            function = SUBSTITUTES[function]
        return function(*args, **kwargs)

    def _check_lists(self, args: Any) -> None:
        if any(isinstance(arg, list | tuple) and self._varies(arg) for arg in args):
            self._fail("it builds a tensor from a list of varying values; torch.stack compiles")


def _is_flag(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and not index.dim()


def _without_scalar_indices(x: Tensor, index: Any, varies: Callable[[Any], bool]) -> Any:
    """Torch would turn a 0-dimensional index into a Python number, so select by it first."""
    parts = list(index) if isinstance(index, tuple) else [index]
    widths = [_axes_taken(part) for part in parts]
    axis = 0
    for place, part in enumerate(parts):
        if isinstance(part, Tensor) and not part.dim() and widths[place] and varies(part):
            x, parts[place] = x[(slice(None),) * axis + (part[None],)], 0
        axis += x.dim() - sum(widths) if part is Ellipsis else widths[place]
    return x, tuple(parts) if isinstance(index, tuple) else parts[0]


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    mask = torch.as_tensor(part) if isinstance(part, Tensor | np.ndarray) else None
    return mask.dim() if mask is not None and mask.dtype in (torch.bool, torch.uint8) else 1
