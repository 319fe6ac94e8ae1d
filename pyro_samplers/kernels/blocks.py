"""Fits a kernel to some of a model's sites, with sweeps for discrete ones that it cannot move."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..proposals.discrete import default_sweeps
from ..proposals.switches import standardised_sweeps
from ..proposals.tailored import tailored_moves
from ..transitions import Block, Conditional, Cycle, Transition, Within
from ..transitions.tailored import Interwoven

if TYPE_CHECKING:
    from .base import Kernel
    from .plan import Plan


def transition_for(kernel: Kernel, plan: Plan, sites: Sequence[str]) -> Transition:
    """Unless the plan's kernel moves every site, the transition takes and gives no gradient."""
    if kernel.moves_discrete:
        return _own_transition(kernel, plan, tuple(sites))
    discrete = [name for name in sites if name in plan.target.discrete]
    # No one step size suits both a spike and a slab, so a default kernel leaves those to sweeps.
    spiked = plan.switches.spiked if plan.switches and plan.kernel.stretches else []
    swept = [name for name in sites if name in spiked]
    rest = tuple(name for name in sites if name not in plan.target.discrete and name not in spiked)
    if len(rest) == len(sites):
        return _own_transition(kernel, plan, rest)
    sweeps = default_sweeps(plan.problem, discrete)
    if plan.switches and (
        more := standardised_sweeps(plan.problem, plan.switches, discrete, swept)
    ):
        sweeps = Cycle((sweeps, more))
    # Sweeps are always a cycle's first part, where ``own_part`` and checkpoints expect them.
    return Cycle((sweeps, _own_transition(kernel, plan, rest)) if rest else (sweeps,))


def _own_transition(kernel: Kernel, plan: Plan, sites: tuple[str, ...]) -> Transition:
    density = plan.density_for(kernel)
    if kernel.picks_sites or (kernel is plan.kernel and sites == plan.sites):
        transition = kernel.transition(_view(plan, sites=sites, density=density))
    else:
        block = Block.of(plan.target.unconstrained.spans, sites)
        conditional = Conditional(density, block, plan.example)
        view = _view(plan, sites=sites, density=conditional, example=block.take(plan.example))
        transition, density = Within(conditional, kernel.transition(view)), plan.problem.density
    if kernel.interweaves and (moves := tailored_moves(plan.problem, sites, density)):
        return Interwoven(transition, Cycle(tuple(moves)))
    return transition


def own_part(transition: Any, kernel: Kernel, has_discrete: bool) -> Any:
    """What the kernel built, inside what ``transition_for`` and warm-up made of it; or None."""
    match transition:
        case Interwoven(own=inner) | Within(inner=inner):
            return own_part(inner, kernel, has_discrete)
        case Cycle(parts=(_, *rest)) if has_discrete and not kernel.moves_discrete:
            return own_part(rest[0], kernel, False) if rest else None
    return transition


def _view(plan: Plan, **changes: object) -> Plan:
    view = copy.copy(plan)
    vars(view).update(changes)
    return view
