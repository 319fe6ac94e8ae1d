"""The ways in which a value leaves torch without passing the dispatcher.

A recording would silently freeze such a value.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .substitutes import substitute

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
        return substitute(function, args, kwargs, function(*args, **kwargs))

    def _check_lists(self, args: Any) -> None:
        if any(isinstance(arg, list | tuple) and self._varies(arg) for arg in args):
            self._fail("it builds a tensor from a list of varying values; torch.stack compiles")
