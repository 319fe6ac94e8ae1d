"""A target made ready to sample: its densities, on one back end, and points to start from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..compiler import (
    CompilerFault,
    Guarded,
    Native,
    NotCompilable,
    Stream,
    WholeFunction,
    compile_guarded,
    in_batch,
    map_leaves,
    run_compiled,
    signature,
    ties_ignored,
    timed_by,
)
from ..target import FAILED_EVALUATION, ModelError, Target
from ..transitions import Density, State
from .backend import PRECISE, STRONG_ZEROS, Backend, Restart
from .evaluation import Evaluator, TorchDensity, means_no_density
from .slowness import Stopwatch
from .verification import spaced, verify

_PROBE_STEPS = (1e-4, 1e-6, 1e-2, 1e-8, 1e-3, 1e-1)
_SHARES_OF_START = (0.25, 0.05)
_MOST_SITES_PROBED = 30
_DOUBLE_PRECISION = torch.finfo(torch.float64).eps
_TOLERATED_ROUNDING = 0.1  # in nats
_PATH_PROBES, _MOST_PATHS_PROBED = 24, 12
# Cached code for a gradient shows that the model is unchanged, which saves recording it twice.
_WITHOUT_GRADIENT: WeakKeyDictionary[Density, Density] = WeakKeyDictionary()


class CompiledModel:
    """A target on one back end. ``example`` is a position of finite density."""

    def __init__(self, target: Target, example: Tensor, backend: Backend) -> None:
        self.target, self.backend = target, backend
        self.native, self.remedies = backend.is_native, backend.remedies
        self._built: dict[bool, Any] = {}  # by whether they have a gradient
        self._stopwatch, self._uncompiled = Stopwatch(), set[Any]()
        self._verified: tuple[np.ndarray, float] | None = None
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
        twin = self._built.get(True) if self.native else None
        twin = None if isinstance(twin, Guarded) else twin  # which is this model's own
        density: Density | None
        if twin is None:
            density = self._prepare_density(with_gradient=False)
        elif (density := _WITHOUT_GRADIENT.get(twin)) is None:
            density = _WITHOUT_GRADIENT[twin] = self._prepare_density(with_gradient=False)
        return self._built.setdefault(False, density)

    @cached_property
    def density_and_gradient(self) -> Native | TorchDensity:
        """The density with its gradient. Without one, this or its calls raise RuntimeError."""
        return self._built.setdefault(True, self._prepare_density(with_gradient=True))

    @cached_property
    def why_no_gradient(self) -> str:
        """Why the gradient cannot be used, or nothing if it can."""
        if fault := self._gradient_fault_at_examples():  # which may be native code's own
            self.density(self.examples[0])
            self.verify(torch.stack(self.examples).numpy(force=True))
        return fault

    @property
    def explanation(self) -> str:
        """Why the model is on its back end, and what native code leaves to torch."""
        guarded = [x for x in self._built.values() if isinstance(x, Guarded)]
        if not guarded:
            return self.backend.explanation
        calls = ", and ".join(dict.fromkeys(reason for x in guarded for reason in x.calls_back))
        part = (
            f"torch is called back where {calls}" if calls else f"{guarded[0].reason}, under guards"
        )
        return f"{self.backend.explanation}; {part}"

    @property
    def with_gradient(self) -> Density | None:
        """The density with its gradient, if that can be used."""
        return None if self.why_no_gradient else self.density_and_gradient

    def _gradient_fault_at_examples(self) -> str:
        example, is_discrete = self.examples[0], self.target.is_discrete
        if is_discrete.all():
            return "Every site is discrete."
        fault = ""
        try:
            mirrored = torch.where(is_discrete, example, -example)
            self.check_gradient(torch.stack([example, mirrored] if self.native else [example]))
            for position in self.examples:  # a user's start may lie just on a step, as of floor
                state = self.density_and_gradient(position)
                if state.log_density.isfinite() and not (fault := self.gradient_fault(state)):
                    return ""
            # Far in a tail, a probability near 1 moves in steps of its rounding, as in a probit.
            for share in _SHARES_OF_START if fault else ():
                nearer = self.density_and_gradient(example.where(is_discrete, share * example))
                if nearer.log_density > state.log_density and not self.gradient_fault(nearer):
                    return ""
        except RuntimeError as error:
            return f"The gradient is missing: {str(error).rstrip('.')}."
        return fault or self.target.explain(example) or "The gradient is not finite."

    @cached_property
    def terms(self) -> Callable[[Tensor], Tensor]:
        return self.prepare_of_position(self.target.terms)

    def prepare_of_position(self, function: Callable[[Tensor], Any]) -> Any:
        """Prepare a function of a position. It gives NaN where it fails or changes its shapes."""
        function = torch.no_grad()(function)
        if self.native:
            return self.prepare(function, self.examples[:1])
        unknown = map_leaves(lambda leaf: leaf * math.nan, function(self.examples[0]))

        def guarded(position: Tensor) -> Any:
            try:
                found = function(position)
            except Exception as error:
                if in_batch() or not means_no_density(error):
                    raise
                return unknown
            return found if signature(found) == signature(unknown) else unknown

        return self.prepare(guarded, self.examples[:1])

    def prepare(
        self, function: Callable[..., Any], *examples: tuple[Any, ...], is_confirmed: bool = False
    ) -> Any:
        """Make a user's function fit to be called inside a transition."""
        if self.native:
            fallback = partial(_unless_failed, function)
            return compile_guarded(
                function, *examples, fallback=fallback, is_confirmed=is_confirmed
            )
        if self.backend.calls_back:
            return WholeFunction(function, examples[0], self.backend.reason)
        return function

    def run(self, function: Callable[..., Any], *args: Any, stream: Stream) -> Any:
        """Call a function that depends on nothing but its arguments."""
        with timed_by(self._stopwatch):
            kind = (function, signature(args)) if self.backend.calls_back else None
            if self.native or (kind and kind not in self._uncompiled):
                try:
                    with ties_ignored():  # those of the model are compiled already
                        return run_compiled(function, *args, stream=stream, scope=self)
                except NotCompilable:
                    if self.native:
                        raise
                    self._uncompiled.add(kind)
            return function(*args)

    def gradient_fault(self, state: State, direction: Tensor | None = None) -> str:
        """Compare the gradient with differences, which also see what autograd was not shown."""
        direction = self.direction if direction is None else direction
        slope, fault = float(state.gradient @ direction), ""
        is_precise = self.native or PRECISE in self.remedies
        precision = _DOUBLE_PRECISION if is_precise else self.precision
        if getattr(self.density_and_gradient, "rounds", False):
            precision = torch.finfo(torch.float32).eps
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
        """Those of the first few sites whose gradient is wrong, or none if autograd raises."""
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

    def verify(self, draws: np.ndarray, evaluations: float = 0) -> None:
        """Hold native code to torch at and around some positions, or raise ``CompilerFault``."""
        if not self.native:
            return
        built = [self._built[kind] for kind in (True, False) if kind in self._built]
        check = partial(verify, self._evaluator(with_gradient=True in self._built), built)
        try:
            check(draws, evaluations)
        except CompilerFault:
            if self._verified is None or not _fails(partial(check, *self._verified)):
                raise
            return  # the model has changed since it was compiled, as a run's globals may
        self._verified = self._verified or (spaced(draws), evaluations)

    def check_gradient(self, positions: Tensor) -> None:
        """Raise ``Restart`` if strong zeros would find a gradient that is now lost to a NaN."""
        if STRONG_ZEROS in self.remedies:
            return
        states = self.density_and_gradient.each(positions.numpy(force=True))
        is_lost = (states.gradient == 0) & ~self.target.is_discrete.numpy(force=True)
        for row in np.flatnonzero(is_lost.any(1) & (states.log_density > -math.inf)):
            weak, strong = (
                TorchDensity(Evaluator(self.target, True, flag))(positions[row]).gradient
                for flag in (False, True)
            )
            if (weak != strong).numpy(force=True)[is_lost[row]].any():
                raise Restart(STRONG_ZEROS)

    def check_rounding(self, draws: Tensor) -> None:
        """Raise ``Restart`` if the torch back end's rounding shows in the log density."""
        if self.native or PRECISE in self.remedies:
            return
        evaluator = self._evaluator(with_gradient=False)
        for position in draws[:: len(draws) // 3 + 1]:
            plain, precise = (TorchDensity(evaluator, flag)(position) for flag in (False, True))
            if (plain.log_density - precise.log_density).abs() > _TOLERATED_ROUNDING:
                raise Restart(PRECISE)

    def in_torch(self, with_gradient: bool) -> Density:
        """The density as torch operators, for a function that is to be ``prepare``d."""
        evaluator = self._evaluator(with_gradient)
        return evaluator if self.native else TorchDensity(evaluator, PRECISE in self.remedies)

    def _evaluator(self, with_gradient: bool) -> Evaluator:
        return Evaluator(self.target, with_gradient, STRONG_ZEROS in self.remedies)

    def _prepare_density(self, with_gradient: bool) -> Density:
        function = self.in_torch(with_gradient)
        if not self.native:
            return self.prepare(function, self.examples[:1])
        density = self._compile_density(with_gradient)
        if isinstance(density, Guarded) and not self._built:
            if density.has_more_paths(_MOST_PATHS_PROBED, [(x,) for x in self._scattered()]):
                raise NotCompilable(f"{density.reason}, along too many paths")
        return density

    def _scattered(self) -> Tensor:
        """Positions around the example, with other discrete values too."""
        example, random = self.examples[0], np.random.default_rng(0)
        points = example.numpy() + random.uniform(-1, 1, (_PATH_PROBES, len(example)))
        for name, lattice in self.target.discrete.items():
            span = self.target.unconstrained.spans[name]
            steps = random.integers(lattice.size or 4, size=points[:, span].shape)
            points[:, span] = steps + (lattice.low if lattice.size else example[span].numpy())
        return torch.from_numpy(points)

    def _compile_density(self, with_gradient: bool) -> Native:
        evaluator = self._evaluator(with_gradient)
        compile_at = partial(
            compile_guarded,
            evaluator,
            fallback=TorchDensity(evaluator, is_precise=self.target.has_float32),
            is_exact=lambda state: state.log_density == -math.inf,
            is_verified=True,
        )
        try:
            with suppress(*FAILED_EVALUATION):  # at the second example
                return compile_at(*[(x,) for x in self.examples])
            return compile_at(self.examples[:1])
        except NotCompilable:
            raise
        except Exception as error:
            for position in self.examples:  # an error of the model's own comes again
                TorchDensity(self._evaluator(with_gradient))(position)
            raise CompilerFault(f"compiling failed with {error!r}") from error


def _unless_failed(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function, and return None where native code would give NaN."""
    try:
        return function(*args)
    except Exception as error:
        if not means_no_density(error):
            raise
        return None


def _fails(check: Callable[[], None]) -> bool:
    try:
        check()
    except CompilerFault:
        return True
    return False


def find_start(target: Target, positions: Iterable[Tensor]) -> Tensor:
    density = TorchDensity(Evaluator(target, with_gradient=False))
    return first_finite(target, density, positions).position


def first_finite(target: Target, density: Density, positions: Iterable[Tensor]) -> State:
    tried = []
    for position in positions:
        state = density(position)
        if state.log_density > -math.inf:
            return state
        tried.append(position)
    where = "the start" if len(tried) == 1 else f"any of {len(tried)} starting points"
    raise ModelError(
        f"The log density is not finite at {where}. {target.explain(tried[0])} "
        "If the model and data are right, give a valid start with "
        "init_strategy=init_to_value(values=...)."
    )
