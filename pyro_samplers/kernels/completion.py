"""Turns a chain's values into whole draws, by drawing the sites that were summed out."""

from __future__ import annotations

from hashlib import shake_128

import numpy as np
import torch
from torch import Tensor

from ..chains.compiled_model import CompiledModel
from ..compiler import CompilerFault, mark_cold
from ..target import Layout
from ..transitions import Density

_MOST_FLIPPED = 0.02  # a share of the elements, by torch's rounding in float32


class Completion:
    """A map from rows in the target's ``constrained`` layout to rows in its ``drawn`` one.

    Its random numbers are a hash of each row and its number in the chain. So they take nothing
    from the chain's generator, and do not depend on how the draws are split into calls.
    """

    def __init__(self, compiled: CompiledModel, density: Density) -> None:
        self._target = target = compiled.target
        self._enumeration = target.enumeration
        kept = [name for name in target.constrained.shapes if name in target.drawn.shapes]
        self._kept = _columns(target.constrained, kept), _columns(target.drawn, kept)
        if not self._enumeration:
            return
        order, sites = self._enumeration.order, self._enumeration.sites
        self._columns = _columns(target.drawn, order)
        # A column holds ``low`` plus its element's index or, if one-hot, whether that is ``hot``.
        widths, lows = [], []
        for name in order:
            count, lattice = sites[name].free_shape.numel(), target.drawn_discrete[name]
            shape = sites[name].shape
            widths += [0 if shape == sites[name].free_shape else shape[-1]] * count
            lows += [lattice.low] * count
        self._count = len(widths)
        self._elements = np.repeat(np.arange(self._count), np.maximum(widths, 1))
        self._hot = np.concatenate([np.arange(width) if width else [-1] for width in widths])
        self._low = np.array(lows)[self._elements]
        self._native = None
        if compiled.native:
            values = density(compiled.examples[0]).values[None].numpy()
            example = torch.from_numpy(np.append(values, _uniforms(values, 0, self._count)))
            # The density's recordings have shown that nothing varying gets out of the model.
            self._native = compiled.prepare(self._indices, (example,), is_confirmed=True)
            if (self._native(example) != self._indices(example)).double().mean() > _MOST_FLIPPED:
                raise CompilerFault("it draws other values of the enumerated sites than torch")

    def __call__(self, values: np.ndarray, first: int = 0) -> np.ndarray:
        """Complete some rows, of which the first has the number ``first`` in its chain."""
        if self._target.drawn is self._target.constrained:
            return values
        rows = np.empty((len(values), self._target.drawn.size))
        rows[:, self._kept[1]] = values[:, self._kept[0]]
        if self._enumeration and len(values):
            given = np.concatenate([values, _uniforms(values, first, self._count)], 1)
            indices = self._each(given)[:, self._elements]
            is_one_hot = self._hot >= 0
            rows[:, self._columns] = np.where(is_one_hot, indices == self._hot, indices + self._low)
        return rows

    def _each(self, rows: np.ndarray) -> np.ndarray:
        if self._native:
            return self._native.each(rows)
        given = torch.tensor(rows, device=self._target.device)
        return torch.stack(list(map(self._indices, given))).numpy(force=True)

    @torch.no_grad()
    def _indices(self, row: Tensor) -> Tensor:
        assert self._enumeration
        mark_cold()  # it runs once for a draw, where the density runs many times
        layout = self._target.constrained
        values, uniforms = row.split_with_sizes([layout.size, self._count])
        return self._enumeration.sample(layout.unpack(values), uniforms).double()


def _columns(layout: Layout, names: list[str]) -> np.ndarray:
    spans = [layout.spans[name] for name in names]
    return np.array([column for span in spans for column in range(span.start, span.stop)], int)


def _uniforms(values: np.ndarray, first: int, count: int) -> np.ndarray:
    seeds = (b"%d:" % number + row.tobytes() for number, row in enumerate(values, first))
    words = np.frombuffer(b"".join(shake_128(seed).digest(4 * count) for seed in seeds), "<u4")
    return (words.reshape(len(values), count) + 0.5) / 2**32
