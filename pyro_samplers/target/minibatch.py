"""A model whose subsampling plates take the rows that they are told to, and otherwise all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor

from .program import PYRO_LOCK


class Plate(NamedTuple):
    name: str
    size: int
    batch_size: int


class WholeData:
    """A model that runs as if no plate had a ``subsample_size``.

    Attributes:
        plates: The plates that asked for a subsample so far, by name.
    """

    def __init__(self, model: Callable[..., Any]) -> None:
        self.model = model
        self.plates: dict[str, Plate] = {}
        self._rows: Mapping[str, Tensor] = {}

    @contextmanager
    def taking(self, plates: Sequence[Plate], rows: Sequence[Tensor]) -> Iterator[None]:
        """A context in which each plate takes its rows, and Pyro scales it up to its full size."""
        with PYRO_LOCK:
            self._rows = {plate.name: taken for plate, taken in zip(plates, rows, strict=True)}
            try:
                yield
            finally:
                self._rows = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def subsample(
            name: str, size: Any, batch_size: Any, rows: Any, use_cuda: Any, device: Any
        ) -> Any:
            if rows is None and batch_size is not None and batch_size < size:
                self.plates[name] = Plate(name, int(size), int(batch_size))
                rows = self._rows[name] if self._rows else torch.arange(size, device=device)
                batch_size = None
            return original.__func__(name, size, batch_size, rows, use_cuda, device)

        # No handler can do this, as a plate refuses any other number of rows than it asked for.
        with PYRO_LOCK:
            original = vars(SubsampleMessenger)["_subsample"]
            SubsampleMessenger._subsample = staticmethod(subsample)  # type: ignore
            try:
                return self.model(*args, **kwargs)
            finally:
                SubsampleMessenger._subsample = original  # type: ignore[method-assign]
