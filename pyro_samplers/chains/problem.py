"""A target made ready to sample: its densities, on one back end, and points to start from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..compiler import (
    NotCompilable,
    Stream,
    compile_function,
    in_batch,
    map_leaves,
    run_compiled,
    signature,
)
from ..target import FAILED_EVALUATION, ModelError, Target
from ..transitions import Density, State

_PROBE_STEPS = (1e-4, 1e-6, 1e-2, 1e-8, 1e-3, 1e-1)
_MOST_SITES_PROBED = 30
_DOUBLE_PRECISION = torch.finfo(torch.float64).eps
# A log density above this cannot resolve a change of 1. It comes of arithmetic that has broken
# down, as a Kalman filter's does at a tiny variance, and would pass for a peak with all the mass.
_OVERFLOW = 1 / _DOUBLE_PRECISION
# Cached code for a gradient shows that the model is unchanged, which saves recording it twice.
_WITHOUT_GRADIENT: WeakKeyDictionary[Density, Density] = WeakKeyDictionary()


class Problem:
    """``example`` is a position of finite density."""

    def __init__(self, target: Target, example: Tensor, native: bool) -> None:
        self.target, self.native = target, native
        offsets = torch.empty_like(example).uniform_(-0.5, 0.5)
        # No continuous coordinate is near zero.
        self.direction = (offsets + offsets.sign() / 2).masked_fill(target.is_discrete, 0.0)
        #: A recording that differs between these two positions has missed something.
        self.examples = example, example + 1e-3 * self.direction
        self.independent_groups: dict[Any, Any] = {}  #: of the discrete blocks probed so far
        self.precision = max(
            torch.finfo(dtype).eps for dtype in target.unconstrained.dtypes.values()
        )

    @cached_property
    def density(self) -> Density:
        twin = vars(self).get("density_and_gradient") if self.native else None
        if twin is None:
            return self._prepare_density(_value_only)
        if twin not in _WITHOUT_GRADIENT:
            _WITHOUT_GRADIENT[twin] = self._prepare_density(_value_only)
        return _WITHOUT_GRADIENT[twin]

    @cached_property
    def density_and_gradient(self) -> Density:
        """Raises a RuntimeError, here or when called, if torch cannot differentiate the model."""
        return self._prepare_density(_with_gradient)

    @cached_property
    def terms(self) -> Callable[[Tensor], Tensor]:
        return self.prepare_of_position(self.target.terms)

    def prepare_of_position(self, function: Callable[[Tensor], Any]) -> Any:
        """Its results are all NaN where it fails, or where their shapes are not the example's."""
        function = torch.no_grad()(function)
        if self.native:
            return compile_function(function, self.examples[:1])
        unknown = map_leaves(lambda leaf: leaf * math.nan, function(self.examples[0]))

        def guarded(position: Tensor) -> Any:
            try:
                found = function(position)
            except FAILED_EVALUATION:
                if in_batch():
                    raise
                return unknown
            return found if signature(found) == signature(unknown) else unknown

        return guarded

    def prepare(self, function: Callable[..., Any], *examples: tuple[Any, ...]) -> Any:
        """Make a user's function fit to be called inside a transition."""
        return compile_function(function, *examples) if self.native else function

    def run(self, function: Callable[..., Any], *args: Any, stream: Stream) -> Any:
        """Call a function that depends on nothing but its arguments."""
        if not self.native:
            return function(*args)
        return run_compiled(function, *args, stream=stream, scope=self)

    def gradient_fault(self, state: State, direction: Tensor | None = None) -> str:
        """Compare the gradient with differences, which also see what autograd was not shown."""
        direction = self.direction if direction is None else direction
        slope, fault = float(state.gradient @ direction), ""
        precision = _DOUBLE_PRECISION if self.native else self.precision
        noise = 4 * precision * (1 + abs(float(state.log_density)))
        for step in _PROBE_STEPS:
            ahead, behind = (
                float(self.density_and_gradient(state.position + by * direction).log_density)
                for by in (step, -step)
            )
            rise, expected = ahead - behind, 2 * step * slope
            size = abs(rise) + abs(expected)
            if 100 * noise < size < math.inf:
                if abs(rise - expected) <= 0.01 * size + noise:
                    return ""
                fault = (
                    "The gradient is missing in part: it disagrees with finite differences, as "
                    "when a latent passes through NumPy, detach(), item() or torch.tensor()."
                )
        return fault

    def sites_lacking_gradient(self) -> list[str]:
        """Among the first few, and none if autograd fails outright."""
        try:
            state = self.density_and_gradient(self.examples[0])
        except RuntimeError:
            return []
        lacking = []
        for name, span in list(self.target.unconstrained.spans.items())[:_MOST_SITES_PROBED]:
            direction = torch.zeros_like(self.direction)
            direction[span] = self.direction[span]
            lacking += [name] if self.gradient_fault(state, direction) else []
        return lacking

    def verify(self, state: State) -> None:
        """Hold native code to torch at one of the chain's own points."""
        if not self.native:
            return
        expected = _guarded(self.target, _value_only, state.position).log_density.item()
        found = state.log_density.item()
        # Native code is float64 throughout, so a float32 model differs by its own rounding, and
        # may overflow where native code is right.
        if self.precision > _DOUBLE_PRECISION and not math.isfinite(expected):
            return
        # The log density of a count n is a small difference of terms near n log n.
        counts = state.position[self.target.is_discrete].abs()
        cancelled = 8 * self.precision * float((counts * counts.log1p()).sum())
        rounding = 100 * math.sqrt(self.precision) * (1 + abs(found)) + cancelled
        if not abs(found - expected) <= rounding:
            raise NotCompilable(f"native code gave the log density {found}, and torch {expected}")

    def _prepare_density(self, evaluate: Callable[[Target, Tensor], State]) -> Density:
        if not self.native:
            return partial(_guarded, self.target, evaluate)
        function = partial(evaluate, self.target)
        try:
            return compile_function(function, *[(x,) for x in self.examples])
        except FAILED_EVALUATION:  # at the second example
            return compile_function(function, self.examples[:1])


def find_start(target: Target, positions: Iterable[Tensor]) -> Tensor:
    return first_finite(target, partial(_guarded, target, _value_only), positions).position


def first_finite(target: Target, density: Density, positions: Iterable[Tensor]) -> State:
    tried = []
    for position in positions:
        state = density(position)
        if state.log_density > -math.inf:
            return state
        tried.append(position)
    where = "the start" if len(tried) == 1 else f"any of {len(tried)} starting points"
    raise ModelError(
        f"The log density or its gradient is not finite at {where}. {target.explain(tried[0])} "
        "If the model and data are right, give a valid start with "
        "init_strategy=init_to_value(values=...)."
    )


def _value_only(target: Target, position: Tensor) -> State:
    # A proposal outside the support is NaN, which the model should never see.
    finite = position.sum().isfinite()
    with torch.no_grad():
        log_density, log_jacobian, values = target.evaluate(torch.where(finite, position, 0.0))
    log_density = torch.where(finite & (log_density < _OVERFLOW), log_density, -math.inf)
    return State(position, log_density, position[:0], values, log_jacobian)


def _with_gradient(target: Target, position: Tensor) -> State:
    if in_batch():  # which forbids requires_grad_
        differentiate = torch.func.grad(lambda x: ((at := target.evaluate(x))[0], at), has_aux=True)
        gradient, (log_density, log_jacobian, values) = differentiate(position)
    else:
        with torch.inference_mode(False), torch.enable_grad():
            variable = position.detach().clone().requires_grad_()
            log_density, log_jacobian, values = target.evaluate(variable)
            (gradient,) = torch.autograd.grad(log_density, variable)
    log_density = log_density.detach()
    usable = (log_density < _OVERFLOW) & gradient.sum().isfinite()
    log_density = torch.where(usable, log_density, -math.inf)
    return State(position, log_density, gradient, values.detach(), log_jacobian.detach())


def _guarded(
    target: Target, evaluate: Callable[[Target, Tensor], State], position: Tensor
) -> State:
    """Where torch and NumPy raise, native code gives NaN. Both mean zero density."""
    try:
        return evaluate(target, position)
    except FAILED_EVALUATION:
        if in_batch():  # it is not known which chain failed
            raise
        gradient = torch.zeros_like(position if evaluate is _with_gradient else position[:0])
        values = position.new_full((target.constrained.size,), math.nan)
        impossible = position.new_full((), -math.inf)
        return State(position, impossible, gradient, values, position.new_zeros(()))
