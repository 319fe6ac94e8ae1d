"""A recorder that keeps the varying values to itself, and leaves poison in their tensors.

Whatever reads such a tensor unseen, be it another thread, DLPack or C++, reads the poison, so the
function fails or its tape changes. Whatever writes to one spoils the poison.
"""

from __future__ import annotations

from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .recorder import DTYPES, SHAPE_ONLY, Recorder, traits
from .tape import NotCompilable, View

#: One on each side of most thresholds, yet small enough to do no harm as a size or a count.
POISONS = 10_007, -10_007
_LARGE = 2**20  # elements of a result whose poison is shared, to save memory


class PoisoningRecorder(Recorder):
    def __init__(self, poison: int, python: Any = None) -> None:
        super().__init__(python)
        self._poisons = {dtype: torch.tensor(poison, dtype=dtype, device="cpu") for dtype in DTYPES}
        self._poisons[torch.bool] = torch.tensor(poison > 0, device="cpu")
        self._values: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()
        self._shared: dict[tuple[int, torch.dtype], Tensor] = {}

    def fail(self, reason: str) -> NoReturn:
        """Note a failure and raise it, since the function cannot go on without its values."""
        super().fail(reason)
        raise NotCompilable(reason)

    def track(self, tensor: Tensor) -> View:
        known = self._storage_count
        view, poison = super().track(tensor), self._poisons[tensor.dtype]
        if view.storage == known and tensor.untyped_storage() not in self._values:
            everything = tensor.data
            if view.shape or view.storage_size != 1:
                everything = everything.as_strided((view.storage_size,), (1,), 0)
            self._values[tensor.untyped_storage()] = everything.clone()
            everything.fill_(poison)
        elif not tensor.equal(poison.expand(view.shape) if view.shape else poison):
            self.fail("it changes a varying value outside torch")
        return view

    def copy(self, tensor: Tensor) -> Tensor:
        twin = super().copy(tensor)
        twin.data.copy_(self._revealed(tensor))
        return twin

    def restore(self) -> None:
        """Give their values back to the tensors that the function has kept, unless large."""
        shared = {poison.data_ptr() for poison in self._shared.values()}
        for storage, values in list(self._values.items()):
            if storage.data_ptr() not in shared:
                storage.copy_(values.untyped_storage())

    def _call(self, is_random: bool, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits(operator).is_view:
            return operator(*args, **kwargs)
        revealed = {key: self._revealed(value) for key, value in kwargs.items()}
        result = super()._call(is_random, operator, self._revealed(args), revealed)
        if traits(operator).mutates:
            return args[0]
        is_large = type(result) is Tensor and result.numel() >= _LARGE and result.dtype in DTYPES
        if is_large and traits(operator).name not in SHAPE_ONLY:
            return self._stand_in(result)
        return result

    def _stand_in(self, result: Tensor) -> Tensor:
        """A tensor with a storage of its own, over memory that it shares with others."""
        key = size, dtype = result.untyped_storage().nbytes() // result.itemsize, result.dtype
        if key not in self._shared:
            self._shared[key] = self._poisons[dtype].repeat(size)
        poison = torch.from_numpy(self._shared[key].numpy())
        self._values[poison.untyped_storage()] = result.as_strided((size,), (1,), 0)
        return poison.as_strided(result.shape, result.stride(), result.storage_offset())

    def _revealed(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._revealed(item) for item in value]
        is_strided = isinstance(value, Tensor) and value.layout is torch.strided
        values = self._values.get(value.untyped_storage()) if is_strided else None
        if values is None:
            return value
        if value.is_complex():
            values = torch.view_as_complex(values.view(-1, 2))
        if not (values.dim() or value.dim()):  # as in the long loops over scalars
            return values
        return values.as_strided(value.shape, value.stride(), value.storage_offset())
