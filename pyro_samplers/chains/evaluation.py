"""A target's state at a position, computed by torch. Native code is a recording of the same."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..compiler import StrongZeros, in_batch, precisely, ties_ignored
from ..target import FAILED_EVALUATION, Evaluation, ModelError, Target
from ..transitions import State

# A log density above this cannot resolve a change of 1. It comes of arithmetic that has broken
# down, and would pass for a peak with all the mass.
OVERFLOW = 1 / torch.finfo(torch.float64).eps

_local = threading.local()


@contextmanager
def exploring() -> Iterator[None]:
    """A context for points that no chain need ever try, where a model that raises has no density.

    An assertion that fails out there is not to end the run.
    """
    outer, _local.is_exploring = getattr(_local, "is_exploring", False), True
    try:
        yield
    finally:
        _local.is_exploring = outer


def means_no_density(error: Exception) -> bool:
    is_exploring = getattr(_local, "is_exploring", False) and not isinstance(error, ModelError)
    return is_exploring or isinstance(error, FAILED_EVALUATION)


@dataclass(frozen=True)
class Evaluator:
    """Gives the state at a position. A log density that is NaN becomes minus infinity."""

    target: Target
    with_gradient: bool
    #: Whether the backward pass takes zero times NaN or infinity for zero.
    strong_zeros: bool = False

    def __call__(self, position: Tensor) -> State:
        return _cleaned(self.raw(position))

    def raw(self, position: Tensor) -> State:
        """The state with every NaN and infinity as torch gave it."""
        gradient, found = (self._differentiated if self.with_gradient else self._plain)(position)
        return State(position, found.log_density, gradient, found.values, found.log_jacobian)

    def backward(self, log_density: Tensor, position: Tensor) -> Tensor:
        with ties_ignored(), StrongZeros() if self.strong_zeros else nullcontext():
            return torch.autograd.grad(log_density, position)[0]

    def impossible(self, position: Tensor) -> State:
        gradient = torch.zeros_like(position if self.with_gradient else position[:0])
        values = position.new_full((self.target.constrained.size,), math.nan)
        log_density = position.new_full((), -math.inf)
        return State(position, log_density, gradient, values, position.new_zeros(()))

    def _plain(self, position: Tensor) -> tuple[Tensor, Evaluation]:
        with ties_ignored():  # a proposal outside the support is NaN, which the model must not see
            finite = position.sum().isfinite()
            position = torch.where(finite, position, 0.0)
        with torch.no_grad():
            found = self.target.evaluate(position)
        log_density = torch.where(finite, found.log_density, -math.inf)
        return position[:0], found._replace(log_density=log_density)

    def _differentiated(self, position: Tensor) -> tuple[Tensor, Evaluation]:
        if in_batch():  # which forbids requires_grad_
            return torch.func.grad(self._with_gradient, has_aux=True)(position)[1]
        with torch.inference_mode(False), torch.enable_grad():
            return self._with_gradient(position.detach().clone().requires_grad_())[1]

    def _with_gradient(self, variable: Tensor) -> tuple[Tensor, tuple[Tensor, Evaluation]]:
        """Evaluate and differentiate. The first result is only there for ``torch.func.grad``."""
        found = self.target.evaluate(variable)
        gradient = self.backward(found.log_density, variable)
        return variable.sum(), (gradient, Evaluation(*[part.detach() for part in found]))


@dataclass(frozen=True)
class TorchDensity:
    """The density of the torch back end. Where torch raises, it is zero, as in native code."""

    evaluator: Evaluator
    #: Whether to repeat every operator in float64. Otherwise only what breaks down is repeated.
    is_precise: bool = False

    def __call__(self, position: Tensor) -> State:
        if in_batch():  # which cannot branch, nor tell which chain has failed
            return _cleaned(self._raw(position, self.is_precise))
        may_retry = not self.is_precise and self.evaluator.target.has_float32
        for is_precise in (False, True) if may_retry else (self.is_precise,):
            try:
                state = self._raw(position, is_precise)
            except Exception as error:
                if not means_no_density(error):
                    raise
                state = self.evaluator.impossible(position)
            if not (may_retry and _has_broken_down(state)):
                break
        return _cleaned(state)

    def each(self, rows: np.ndarray) -> State:
        """The state at each row, stacked as NumPy arrays, as native code gives it."""
        states = map(self, torch.tensor(rows, device=self.evaluator.target.device))
        return State._make(torch.stack(x).numpy(force=True) for x in zip(*states, strict=True))

    def _raw(self, position: Tensor, is_precise: bool) -> State:
        if not is_precise:
            return self.evaluator.raw(position)
        return precisely(self.evaluator.raw, position)[1]


def _has_broken_down(state: State) -> bool:
    """Whether float32 may have overflowed, underflowed or failed to factorise a matrix."""
    return not (state.log_density + 0 * state.values.sum()).item() < math.inf


def _cleaned(state: State) -> State:
    """Replace what is not finite. Any gradient will do there, since a test follows each move."""
    with ties_ignored():
        log_density = torch.where(state.log_density < OVERFLOW, state.log_density, -math.inf)
        gradient = torch.where(state.gradient.abs() < math.inf, state.gradient, 0.0)
    return state._replace(log_density=log_density, gradient=gradient)
