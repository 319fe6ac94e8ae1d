"""A recorder that keeps the varying values to itself, and leaves poison in their tensors.

Whatever reads such a tensor unseen, be it another thread, DLPack or C++, reads the poison, so the
function fails or its tape changes. Whatever writes to one spoils the poison.
"""

from __future__ import annotations

from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .recorder import Recorder, traits, unrecorded
from .tape import NotCompilable, View

#: One on each side of most thresholds, yet small enough to do no harm as a size or a count.
POISONS = 10_007, -10_007


class PoisoningRecorder(Recorder):
    def __init__(self, poison: int) -> None:
        super().__init__()
        self._poison = poison
        self._values: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()

    def fail(self, reason: str) -> NoReturn:
        """Raised as well, since the function cannot go on without its values."""
        super().fail(reason)
        raise NotCompilable(reason)

    def track(self, tensor: Tensor) -> View:
        view, storage = super().track(tensor), tensor.untyped_storage()
        with unrecorded():
            if storage not in self._values:
                everything = tensor.data.as_strided((view.storage_size,), (1,), 0)
                self._values[storage] = everything.clone()
                everything.fill_(self._poison_for(tensor))
        return view

    def describe(self, value: Any) -> Any:
        if isinstance(value, Tensor) and self.varies(value):
            with unrecorded():
                is_spoilt = bool((value != self._poison_for(value)).any())
            if is_spoilt:
                self.fail("it changes a varying value outside torch")
        return super().describe(value)

    def copy(self, tensor: Tensor) -> Tensor:
        twin = super().copy(tensor)
        twin.data.copy_(self._revealed(tensor))
        return twin

    def restore(self) -> None:
        """Give their values back to the tensors that the function has kept."""
        for storage, values in list(self._values.items()):
            storage.copy_(values.untyped_storage())

    def _call(self, is_random: bool, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits(operator).is_view:
            return operator(*args, **kwargs)
        revealed = {key: self._revealed(value) for key, value in kwargs.items()}
        result = super()._call(is_random, operator, self._revealed(args), revealed)
        return args[0] if traits(operator).mutates else result

    def _revealed(self, value: Any) -> Any:
        if not self.varies(value):
            return value
        if not isinstance(value, Tensor):
            return [self._revealed(item) for item in value]
        values = self._values[value.untyped_storage()]
        return values.as_strided(value.shape, value.stride(), value.storage_offset())

    def _poison_for(self, tensor: Tensor) -> int:
        return self._poison > 0 if tensor.dtype is torch.bool else self._poison
