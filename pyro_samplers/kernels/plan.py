"""What the chains of one run share: the model on its back end, and the untuned transition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from pyro.infer.autoguide.initialization import init_to_uniform
from torch import Tensor

from ..chains.problem import PRECISE, Problem, Restart, find_start, first_finite
from ..compiler import NotCompilable
from ..proposals.discrete import default_sweeps
from ..target import ModelError, ModelTarget, PotentialTarget, Target, listed
from ..target.autograd import fit_for_autograd, trying_autograd
from ..target.switches import Switches
from ..transitions import Cycle, Density, State, Transition
from ..transitions.state import parts_of
from ..transitions.tailored import InChart
from ..warmup import Means
from .blocks import transition_for
from .starts import candidate_starts

if TYPE_CHECKING:
    from .base import Kernel

Params = Mapping[str, Any]
_RIVALS, _RIVALS_WITHOUT_GRADIENT = 8, 4


class Plan:
    """``initial_params`` are the first chain's, unconstrained, if the user gave any.

    ``prefers_batch`` tells from the target and a position whether to pass over native code.
    """

    @trying_autograd()
    def __init__(
        self,
        kernel: Kernel,
        args: Sequence[Any],
        kwargs: Params,
        initial_params: Params | None,
        prefers_batch: Callable[[Target, Tensor], bool] = lambda target, position: False,
    ) -> None:
        args, kwargs = fit_for_autograd((args, kwargs))
        self.kernel, self.args, self.kwargs = kernel, args, kwargs
        self.target: Target
        if kernel.model is None:
            self.target = PotentialTarget(kernel.potential_fn, initial_params)
        else:
            self.target = ModelTarget(
                kernel.model, args, kwargs, kernel.init_strategy, kernel.takes_discrete
            )
        self.sites = tuple(self.target.unconstrained.shapes)
        #: A position of finite density.
        self.example = find_start(self.target, self._starts(initial_params))
        self.is_vectorised, self.remedies = False, tuple[str, ...]()
        is_free = kernel.requested_backend == "auto" and self.target.device.type == "cpu"
        self.is_torch_for_batch = is_free and prefers_batch(self.target, self.example)
        if self.is_torch_for_batch:
            self._build(native=False, reason="a batch of chains was preferred to native code")
        else:
            self.choose_backend()

    @cached_property
    def switches(self) -> Switches | None:
        """Which continuous sites the discrete ones shift or scale, if the model has both kinds."""
        target = self.target
        is_mixed = 0 < len(target.discrete) < len(target.unconstrained.shapes)
        return (
            Switches(target, self.example) if is_mixed and isinstance(target, ModelTarget) else None
        )

    def choose_backend(self) -> None:
        if self.kernel.requested_backend == "torch":
            self._build(native=False, reason='backend="torch" was asked for')
        elif self.target.device.type != "cpu":
            self.fall_back(NotCompilable(f"its tensors are on {self.target.device}"))
        else:
            try:
                self._build(native=True, reason="the model and the transition compile")
            except NotCompilable as error:
                self.fall_back(error)

    def note_batching(self, is_vectorised: bool, reason: str) -> None:
        self.is_vectorised = is_vectorised
        way = "as one batch" if is_vectorised else "one by one"
        self.kernel.backend_reason = f"{self._reason}; chains move {way}, as {reason}"

    def density_for(self, kernel: Kernel) -> Density:
        if not kernel.needs_gradient:
            return self.problem.density
        if self._fault:
            sites = self.problem.sites_lacking_gradient()
            raise ModelError(
                f"{type(kernel).__name__} needs the gradient of the log density. {self._fault} "
                + (f"Follow {listed(sites)} through the model. " if sites else "")
                + "MetropolisHastings and SIR need none."
            )
        return self.problem.density_and_gradient

    def recover(self, error: NotCompilable | Restart) -> None:
        """Build everything again, so that a run that starts afresh does not meet the error."""
        if isinstance(error, Restart):
            self.remedies += error.args
            self._build(self.problem.native, self._reason)
        elif self.problem.native:
            self.fall_back(error)
        else:
            raise error

    def fall_back(self, error: NotCompilable) -> None:
        reason = f"the model or proposal cannot be compiled: {error}"
        if self.kernel.requested_backend == "native":
            raise ModelError(f'backend="native" failed, as {reason}. Use backend="auto".') from None
        self._build(native=False, reason=reason)

    def start(self, initial_params: Params | None) -> State:
        return first_finite(self.target, self.density, self._starts(initial_params))

    def means(self, steps: int) -> Means:
        """For one chain's warm-up."""
        is_mixed = 0 < len(self.target.discrete) < len(self.sites)
        sweeps = self.sweeps() if is_mixed else None
        if sweeps:
            charts = parts_of(self.transition, InChart)
            if standardised := [chart for chart in charts if isinstance(chart.inner, Cycle)]:
                sweeps = Cycle((sweeps, *standardised))
        count = _RIVALS if self.with_gradient else _RIVALS_WITHOUT_GRADIENT
        rivals = self.target.draw_dispersed(count if steps else 0)
        return Means(steps, self.density, self.with_gradient, sweeps, rivals, self.kernel.stretches)

    def _build(self, native: bool, reason: str) -> None:
        self.problem = Problem(self.target, self.example, native, self.remedies)
        self.backend = self.kernel.backend = "native" if native else "torch"
        self.kernel.backend_reason = self._reason = reason
        if PRECISE in self.remedies and not native:
            self.kernel.backend_reason += "; it computes in float64, as float32 is too coarse"
        problem, discrete = self.problem, list(self.target.discrete)
        #: Gives the default ones, of all the discrete sites.
        self.sweeps = cache(partial(default_sweeps, problem, discrete))
        all_discrete = len(discrete) == len(self.sites)
        try:
            self._fault = "Every site is discrete." if all_discrete else self._gradient_fault()
        except Restart as error:
            return self.recover(error)
        if self._fault:  # which may be native code's own
            problem.density(self.example)
            problem.verify(torch.stack(problem.examples).numpy(force=True))
        self.with_gradient = None if self._fault else problem.density_and_gradient
        #: The one that the transition is to use.
        self.density = problem.density if discrete else self.density_for(self.kernel)
        self.transition: Transition = transition_for(self.kernel, self, self.sites)

    def _gradient_fault(self) -> str:
        problem, example = self.problem, self.example
        try:
            mirrored = torch.where(self.target.is_discrete, example, -example)
            problem.check_gradient([example, mirrored] if problem.native else [example])
            for position in problem.examples:
                state = problem.density_and_gradient(position)
                if state.log_density.isfinite():
                    return problem.gradient_fault(state)
        except RuntimeError as error:
            return f"The gradient is missing: {str(error).rstrip('.')}."
        return self.target.explain(self.example) or "The gradient is not finite."

    def _starts(self, initial_params: Params | None) -> Iterable[Tensor]:
        if initial_params is None:
            return candidate_starts(self.target, self.kernel.init_strategy is init_to_uniform)
        return [self.target.unconstrained.checked_pack(initial_params, "initial_params").detach()]
