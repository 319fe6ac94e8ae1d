"""An endless supply of batches, from a table of points or from a loader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .networks import Network, as_batch


def batches(data: Any, batch_size: int, energy: Network) -> Iterator[Tensor]:
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size, shuffle=not isinstance(data, IterableDataset))
    is_table = hasattr(data, "__array__") or isinstance(data, list | tuple | str | Mapping)
    if is_table or not isinstance(data, Iterable):
        return _drawn(as_batch("data", data, energy), batch_size)
    return _epochs(data, energy)


def _drawn(points: Tensor, batch_size: int) -> Iterator[Tensor]:
    while True:
        yield points[torch.randint(len(points), (batch_size,), device=points.device)]


def _epochs(loader: Iterable[Any], energy: Network) -> Iterator[Tensor]:
    shape = None
    while True:
        points = None
        for item in loader:
            first = item[0] if isinstance(item, list | tuple) else item  # the rest are labels
            points = as_batch("A batch of data", first, energy)
            shape = points.shape[1:] if shape is None else shape
            if points.shape[1:] != shape:
                raise ValueError(
                    f"data gave points of shape {tuple(shape)}, and then {tuple(points.shape[1:])}."
                )
            yield points
        if points is None:
            raise ValueError("data gives no batches: it is empty, or an iterator that has run out.")


def first_batches(supply: Iterator[Tensor], rows: int) -> Iterator[Tensor]:
    """Yield batches until they hold at least ``rows`` rows."""
    while rows > 0:
        batch = next(supply)
        rows -= len(batch)
        yield batch
