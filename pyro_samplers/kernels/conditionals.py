"""Blocks of ``Gibbs`` that draw from an exact conditional."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ..chains.backend import TORCH_LOOPS, Restart
from ..compiler import NotCompilable
from ..proposals import Proposal
from ..target import Sites, listed
from ..transitions import ForeignMove, Transition
from ..transitions.gibbs import ConditionalDraw
from ..univariate import NotLogConcave, adaptive_rejection_sample
from .plan import Plan


class _GivenConditional(Proposal):
    symmetric = True  # it is never tested, so it needs no density

    def __init__(self, function: Callable[[Sites], Any], sites: tuple[str, ...]) -> None:
        self.function, self.sites = function, sites

    @property
    def _label(self) -> str:
        return f"The conditional of {listed(self.sites)}"

    def sample(self, current: Sites) -> Mapping[str, Tensor]:
        drawn = self.function(current)
        if len(self.sites) == 1 and drawn is not None and not isinstance(drawn, Mapping):
            return {self.sites[0]: drawn}
        return drawn


def by_function(function: Callable[[Sites], Any], plan: Plan, sites: tuple[str, ...]) -> Transition:
    proposal, rule = _GivenConditional(function, sites), partial(ConditionalDraw, plan.density)
    return proposal.transition(plan.scope(rule, proposal)._replace(sites=sites))


def by_adaptive_rejection(plan: Plan, sites: tuple[str, ...]) -> Transition:
    """Each element in turn, on its own scale, where its conditional must be log-concave."""
    target = plan.target
    if discrete := [name for name in sites if name in target.discrete]:
        raise ValueError(f"Adaptive rejection cannot draw the discrete {listed(discrete)}.")
    if plan.compiled.native:
        raise NotCompilable("a block draws by adaptive rejection")
    if plan.compiled.backend.calls_back:
        raise Restart(TORCH_LOOPS)

    def log_density(values: Tensor, index: int, x: float) -> float:
        values[index] = x
        state = plan.density(target.unconstrain(values))
        is_constrained = float(state.log_density - state.log_jacobian)
        return is_constrained if math.isfinite(is_constrained) else -math.inf

    def draw(values: Tensor) -> Tensor:
        values = values.clone()
        for name in sites:
            for index in range(len(values))[target.constrained.spans[name]]:
                conditional, start = partial(log_density, values, index), values[index].item()
                try:
                    values[index] = adaptive_rejection_sample(conditional, start=start)[0]
                except NotLogConcave as error:
                    raise NotLogConcave(f"The conditional of site {name!r}: {error}") from None
        return target.unconstrain(values)

    return ConditionalDraw(plan.density, ForeignMove(draw, None, is_constrained=True))
