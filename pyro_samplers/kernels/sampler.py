"""A kernel's transition, built for one model on one back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..chains.backend import Backend, falling_back
from ..target import SumsOut
from ..target.program import trying_autograd
from ..transitions import Transition
from .algorithm import Algorithm
from .blocks import transition_for
from .plan import Params, Plan, Posterior


class Sampler(NamedTuple):
    """What the chains of one run share."""

    kernel: Algorithm
    plan: Plan
    transition: Transition  #: before any tuning

    def after(self, error: BaseException) -> Sampler:
        """The sampler on the back end that avoids an error."""
        return on_backend(self.kernel, self.plan.posterior, self.plan.compiled.backend.after(error))


def build_sampler(
    kernel: Algorithm, args: Sequence[Any], kwargs: Params, initial_params: Params | None = None
) -> Sampler:
    """Read the kernel's model, and compile it with the transition if wanted and possible."""
    posterior = read_model(kernel, args, kwargs, initial_params)
    return on_backend(kernel, posterior, Backend.first(kernel.requested_backend, posterior.target))


def read_model(
    kernel: Algorithm,
    args: Sequence[Any],
    kwargs: Params,
    initial_params: Params | None,
    may_sum_out: SumsOut = SumsOut.TIED,
) -> Posterior:
    options = kernel.init_strategy, kernel.potential_fn, initial_params, kernel.takes_discrete
    sums_out = min(may_sum_out, kernel.sums_out)
    return Posterior.of(kernel.model, args, kwargs, *options, sums_out, kernel.given_transforms)


def on_backend(kernel: Algorithm, posterior: Posterior, backend: Backend) -> Sampler:
    """The sampler on that back end, or on the first after it that works."""
    return falling_back(partial(_build, kernel, posterior), backend)


@trying_autograd()
def _build(kernel: Algorithm, posterior: Posterior, backend: Backend) -> Sampler:
    kernel.backend, kernel.backend_reason = backend.name, backend.explanation
    plan = Plan.of(posterior, backend, kernel.needs_gradient)
    # No one step size suits both a spike and a slab, so a default kernel leaves those to sweeps.
    plan = replace(plan, sweeps_spikes=kernel.adds_moves)
    transition = transition_for(kernel, plan, plan.sites, is_outermost=True)
    kernel.backend_reason = plan.compiled.explanation
    return Sampler(kernel, plan, transition)
