"""The starts of a thorough search for modes, with one at each component of a mixture.

In many dimensions a wide component's tail hides a narrow one: outside a small ball, the narrow one
changes neither the density nor its gradient, even in the last digit. But the model computes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...chains.compiled_model import CompiledModel
from ...chains.runner import Runner
from ...compiler import NotCompilable
from ...geometry import unit_metric
from ...transitions import Density, State, scalar
from .peaks import Optimiser, continuous_block

_SUMS = torch.logsumexp, Tensor.logsumexp, torch.special.logsumexp
_PAIRS = torch.logaddexp, Tensor.logaddexp
_MOST_CHOICES = 64
_ALONG_A_LINE = np.outer([1, -1], 2 ** np.arange(-2, 7, 0.5)).ravel()


def widened(compiled: CompiledModel, dispersed: Tensor, position: Tensor) -> np.ndarray:
    """The starts of a thorough search, from a target's ``draw_dispersed``. It may compile.

    Those that are uniform are spread up to 64 times as far. As many starts again lie along the
    diagonal and the axes, and one at the peak of each component of a mixture.
    """
    starts, count = dispersed.numpy(force=True).copy(), len(dispersed)
    size, labels = len(position), starts[1::2].copy()  # only those from the prior are whole
    starts[::2] *= 2.0 ** (np.arange(len(starts[::2])) % 13 / 2)[:, None]
    lines = np.vstack([np.ones(size), np.eye(min(size, count), size)])
    along = np.multiply.outer(_ALONG_A_LINE, lines[: count // len(_ALONG_A_LINE)])
    starts = np.vstack([starts, along.reshape(-1, size)])
    is_discrete = compiled.target.is_discrete.numpy(force=True)
    starts = np.where(is_discrete, np.resize(labels, starts.shape), starts)
    return np.vstack([starts, _component_peaks(compiled, position)])


def _component_peaks(compiled: CompiledModel, start: Tensor) -> np.ndarray:
    """One in each row. There are none unless the model has a mixture and a gradient."""
    none = np.empty((0, len(start)))
    if compiled.with_gradient is None:
        return none
    plain = compiled.in_torch(with_gradient=True)
    with _OneComponent(scalar(0)) as mixtures:
        plain(start)
    if mixtures.choices == 1:
        return none
    try:
        density = compiled.prepare(partial(_opened, plain), (start, scalar(0)))
    except NotCompilable:
        return none
    block, starts = continuous_block(compiled.target), start.numpy(force=True)[None]
    metric = unit_metric(np.ones(len(block.columns)))
    components = (_Component(density, scalar(choice)) for choice in range(mixtures.choices))
    optimisers = (Optimiser(Runner(compiled), component, block, metric) for component in components)
    return np.concatenate([optimiser.maximise(starts).positions for optimiser in optimisers])


class _Component(NamedTuple):
    density: Callable[[Tensor, Tensor], State]
    choice: Tensor

    def __call__(self, position: Tensor) -> State:
        return self.density(position, self.choice)


def _opened(density: Density, position: Tensor, choice: Tensor) -> State:
    with _OneComponent(choice):
        return density(position)


class _OneComponent(TorchFunctionMode):
    """Keeps one term of each log-sum-exp of the latents. The digits of ``choice`` say which."""

    def __init__(self, choice: Tensor) -> None:
        super().__init__()
        self.choices = 1  #: how many differ, of the sums seen so far
        self._choice, self._place = choice, 1

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _PAIRS and len(args) == 2 and any(term.requires_grad for term in args):
            return torch.where(self._digit(2) == 0, *args)
        if function in _SUMS and args and args[0].requires_grad and args[0].dim():
            terms, axis = args[0], args[1] if len(args) > 1 else kwargs.get("dim")
            if isinstance(axis, int):
                last = terms.movedim(axis, -1)
                size = last.shape[-1]
                kept = torch.arange(size, device=terms.device) == self._digit(size)
                args = torch.where(kept, last, -math.inf).movedim(-1, axis), *args[1:]
        return function(*args, **kwargs)

    def _digit(self, base: int) -> Tensor:
        """Once there are too many combinations, later sums share digits with earlier ones."""
        place = self._place if self._place * base <= _MOST_CHOICES else 1
        self._place = place * base
        self.choices = min(max(self.choices, self._place), _MOST_CHOICES)
        return (self._choice / place).floor() % base
