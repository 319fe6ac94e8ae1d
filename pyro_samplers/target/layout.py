"""Where each named tensor lies in one flat vector."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..options import listed

#: A tensor for each site, by its name.
Sites = dict[str, Tensor]


class Layout:
    """The places of named tensors in one float64 vector, in the sorted order of their names."""

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        dtypes: Mapping[str, torch.dtype],
        device: torch.device | str = "cpu",
    ) -> None:
        self.shapes = {name: torch.Size(shapes[name]) for name in sorted(shapes)}
        self.dtypes = {name: dtypes[name] for name in self.shapes}
        self.device = torch.device(device)
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, shape in self.shapes.items():
            self.spans[name] = slice(self.size, self.size + shape.numel())
            self.size += shape.numel()
        self._sizes = [shape.numel() for shape in self.shapes.values()]
        distinct = set(self.dtypes.values())
        self._shared_dtype = distinct.pop() if len(distinct) == 1 else None

    def pack(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Join one tensor per name into shape ``(size,)``. Nothing is checked."""
        return torch.cat([_flattened(tensors[name]) for name in self.shapes]).double()

    def unpack(self, flat: Tensor) -> dict[str, Tensor]:
        """Split ``(..., size)`` into a tensor per name, each in its own dtype. May return views."""
        if self._shared_dtype is not None:
            flat = flat.to(self._shared_dtype)
        batch_shape = flat.shape[:-1]
        # One split has a gradient of linear cost, where a slice per name would be quadratic.
        pieces = flat.split_with_sizes(self._sizes, -1) if len(self._sizes) != 1 else (flat,)
        tensors = {}
        for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True):
            if len(shape) != 1:
                piece = piece.reshape(batch_shape + shape)
            tensors[name] = piece if self._shared_dtype else piece.to(self.dtypes[name])
        return tensors

    def checked_pack(self, tensors: Mapping[str, Any], what: str) -> Tensor:
        """Pack a user's tensors, arrays, lists or numbers. Errors call them ``what``."""
        if not isinstance(tensors, Mapping):
            raise ValueError(
                f"{what} must be a dict from site names to tensors, not {type(tensors).__name__}."
            )
        faults = []
        if unknown := [name for name in tensors if name not in self.shapes]:
            faults.append(f"has the unknown {listed(unknown)}")
        if missing := [name for name in self.shapes if name not in tensors]:
            faults.append(f"lacks {listed(missing)}")
        if faults:
            raise ValueError(
                f"{what} {' and '.join(faults)}. Give one value for each latent site: "
                f"{listed(self.shapes)}."
            )
        return self.pack({name: self._checked(name, tensors[name], what) for name in self.shapes})

    def _checked(self, name: str, value: Any, what: str) -> Tensor:
        try:
            tensor = as_tensor(value, dtype=torch.float64, device=self.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{what}[{name!r}] must be a tensor of numbers: {error}") from None
        if tensor.shape != self.shapes[name]:
            raise ValueError(
                f"{what}[{name!r}] has shape {tuple(tensor.shape)}. "
                f"Give it shape {tuple(self.shapes[name])}."
            )
        if not tensor.isfinite().all():
            raise ValueError(f"{what}[{name!r}] holds NaN or infinity. Give finite values.")
        return tensor


def as_tensor(value: Any, **options: Any) -> Tensor:
    """A user's value as a tensor.

    It also takes what torch refuses: pandas objects, and arrays that are reversed or read-only.
    """
    is_array = hasattr(value, "__array__") and not isinstance(value, Tensor)
    return torch.as_tensor(np.array(value) if is_array else value, **options)


def _flattened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)
