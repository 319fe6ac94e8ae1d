"""A digest of all the numbers that a function takes in, wherever it keeps them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyro
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .file import digest


def constants_of(function: Callable[[], Any]) -> dict[str, str] | None:
    """Digests of the "operations" that it calls and of their constant "operands".

    None if two calls differ, as when it keeps a cache or a scratch tensor.
    """
    found = []
    for _ in range(2):
        with _Digester() as seen:
            function()
        found.append({"operations": seen.names.hexdigest(), "operands": seen.operands.hexdigest()})
    return found[0] if found[0] == found[1] else None


def arithmetic(device: torch.device) -> str:
    """A digest that is equal for processes in which the same code computes the same bits."""
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0), device="cpu")
    y = x.double().numpy()
    results = [x @ x, x.exp(), x.lgamma(), x.sum(), y @ y, np.exp(y), np.log(abs(y))]
    setting = [torch.__version__, pyro.__version__, np.__version__, torch.get_num_threads()]
    return digest([results, list(map(str, setting)), device.type])


class _Digester(TorchFunctionMode):
    def __init__(self) -> None:
        self.names, self.operands = hashlib.sha256(), hashlib.sha256()
        self._known = WeakIdKeyDictionary()  # results, and constants that have been digested

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.names.update(getattr(func, "__name__", "").encode())
        self._take([args, list(kwargs.values())])
        result = func(*args, **kwargs)
        for output in result if isinstance(result, list | tuple) else [result]:
            if torch.is_tensor(output):
                self._known[output] = True
        return result

    def _take(self, operand: Any) -> None:
        if isinstance(operand, list | tuple):
            for item in operand:
                self._take(item)
        elif isinstance(operand, slice):
            self._take([operand.start, operand.stop, operand.step])
        elif isinstance(operand, int | float | np.number):
            self.operands.update(f"{complex(operand)},".encode())  # 1 is as good as 1.0
        elif torch.is_tensor(operand):
            if operand not in self._known:
                self._known[operand] = True
                self.operands.update(digest(operand).encode())
        elif hasattr(operand, "__array__"):
            self.operands.update(digest(operand).encode())
