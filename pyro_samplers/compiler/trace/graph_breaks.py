"""A watch on torch functions, which must show the recorder what they do with a varying value.

A value that left torch unseen would be frozen in the recording. So a function must hand each
varying argument to the dispatcher or return it, and give nothing but tensors, unless it is known
to read no values. What does not come by here at all is left to ``poison``.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .substitutes import SUBSTITUTES
from .ties import unwrapped

if TYPE_CHECKING:
    from .recorder import Recorder

# These take only the shape, type or autograd record of an argument, or dispatch on its values.
_HARMLESS = {
    *"__get__ __set__ __delete__ __len__ __dir__ dim ndimension size numel nelement stride".split(),
    *"storage_offset element_size get_device dim_order result_type is_same_size is_set_to".split(),
    *"is_floating_point is_complex is_signed is_contiguous is_conj is_neg is_inference".split(),
    *"to type type_as expand_as view_as reshape_as new_empty new_empty_strided new_zeros".split(),
    *"new_ones empty_like zeros_like ones_like full_like new_full".split(),
    *"grad backward requires_grad_ retain_grad register_hook detach_".split(),
    *"t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_".split(),
}
_MAKE_ANOTHER = {"new", "new_tensor"}  # of the type of their first argument
# The recorder sees what these give to Python, and guards it or refuses.
_GUARDED = {
    *"__bool__ __int__ __index__ __float__ __contains__ item is_nonzero equal allclose".split()
}


class GraphBreakWatch(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name, recorder = kwargs or {}, function.__name__, self._recorder
        if name in _HARMLESS:
            return function(*args, **kwargs)
        given = self._varying((*args[name in _MAKE_ANOTHER :], *kwargs.values()))
        if not given:
            return function(*args, **kwargs)
        if name == "__format__" and _caller().startswith("pyro.distributions."):
            return "?"  # for the message of an assertion, which is written before it is needed
        recorder.seen.clear()
        if function is Tensor.__getitem__ and self._varies(args[1]):
            args = _without_scalar_indices(args[0], args[1], self._varies)
        elif function is Tensor.__setitem__ and _is_flag(args[1]) and self._varies(args[1]):
            args = args[0][None], args[1][None], args[2]  # torch would branch on it
        result = SUBSTITUTES.get(function, function)(*args, **kwargs)
        unseen = given - recorder.seen
        if unseen and (name.endswith("__") or not name.endswith("_")):
            unseen -= self._varying([result])  # a view, or the argument itself
        is_guarded = name in _GUARDED
        if result is not NotImplemented and (unseen or not (is_guarded or _only_tensors(result))):
            is_listed = any(isinstance(arg, list) and self._varies(arg) for arg in args)
            advice = "; torch.stack joins a list of them" if is_listed else ""
            recorder.fail(f"it takes a varying value out of torch by {name}{advice}")
        return result

    def _varies(self, value: Any) -> bool:
        return bool(self._varying([value]))

    def _varying(self, values: Iterable[Any]) -> set[int]:
        """The storages of the varying tensors in a pytree."""
        found = set()
        for value in values:
            if isinstance(value, Tensor):
                if (index := self._recorder.storage_index(unwrapped(value))) is not None:
                    found.add(index)
            elif isinstance(value, (list, tuple)):
                found |= self._varying(value)
        return found


def _caller() -> str:
    """The module that has called the torch function being watched."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(2)))
    return next(name for name in modules if not name.startswith("torch."))


def _only_tensors(result: Any) -> bool:
    if result is None or isinstance(result, Tensor):
        return True
    return isinstance(result, list | tuple) and all(map(_only_tensors, result))


def _is_flag(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and not index.dim()


def _without_scalar_indices(x: Tensor, index: Any, varies: Callable[[Any], bool]) -> Any:
    """A tensor and an index, with the varying 0-dimensional parts of the index applied.

    Torch would turn those into Python numbers.
    """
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
