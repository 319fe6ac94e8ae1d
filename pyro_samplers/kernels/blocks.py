"""Fits a kernel to some of a model's sites, with sweeps for discrete ones that it cannot move."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..proposals.discrete import default_sweeps
from ..transitions import Block, Conditional, Cycle, Transition, Within

if TYPE_CHECKING:
    from .base import Kernel
    from .plan import Plan


def transition_for(kernel: Kernel, plan: Plan, sites: Sequence[str]) -> Transition:
    """Unless the plan's kernel moves every site, the transition takes and gives no gradient."""
    swept = [name for name in sites if name in plan.target.discrete and not kernel.moves_discrete]
    own = tuple(name for name in sites if name not in swept)
    parts: list[Transition] = [default_sweeps(plan.problem, swept)] if swept else []
    density = plan.density_for(kernel) if own else None
    if own and (kernel.picks_sites or (kernel is plan.kernel and not swept)):
        parts.append(kernel.transition(_view(plan, sites=own, density=density)))
    elif density:
        block = Block.of(plan.target.unconstrained.spans, own)
        conditional = Conditional(density, block, plan.example)
        view = _view(plan, sites=own, density=conditional, example=block.take(plan.example))
        parts.append(Within(conditional, kernel.transition(view)))
    return Cycle(tuple(parts)) if swept else parts[0]


def own_part(transition: Any, kernel: Kernel, has_discrete: bool) -> Any:
    """What the kernel built, inside what ``transition_for`` made of it; or None."""
    if has_discrete and not kernel.moves_discrete:
        sweeps, *rest = transition.parts
        transition = rest[0] if rest else None
    return transition.inner if isinstance(transition, Within) else transition


def _view(plan: Plan, **changes: object) -> Plan:
    view = copy.copy(plan)
    vars(view).update(changes)
    return view
