"""Fits a kernel to some of a model's sites, with sweeps for discrete ones that it cannot move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..proposals.discrete import default_sweeps
from ..proposals.reparameterised import standardised_sweeps, tailored_moves
from ..transitions import Block, Composition, Conditional, Transition, WithinGibbs
from ..transitions.reparameterised import Interweaving, Reparameterised
from .algorithm import Algorithm
from .plan import Plan


def transition_for(
    kernel: Algorithm, plan: Plan, sites: Sequence[str], is_outermost: bool = False
) -> Transition:
    """The kernel's transition of those sites, with sweeps for the discrete ones.

    It takes and gives no gradient, unless it is the run's outermost and moves every site itself.
    """
    if kernel.moves_discrete:
        return _own_transition(kernel, plan, tuple(sites), is_outermost)
    discrete = [name for name in sites if name in plan.target.discrete]
    switches = plan.switches()
    rest = own_sites(plan, sites)
    swept = [name for name in sites if name not in rest and name not in plan.target.discrete]
    if len(rest) == len(sites):
        return _own_transition(kernel, plan, rest, is_outermost)
    sweeps = default_sweeps(plan.compiled, discrete)
    if switches and (more := standardised_sweeps(plan.compiled, switches, discrete, swept)):
        sweeps = Composition((sweeps, more))
    # Sweeps are always a cycle's first part, where ``own_part`` expects them.
    return Composition((sweeps, _own_transition(kernel, plan, rest, False)) if rest else (sweeps,))


def own_sites(plan: Plan, sites: Sequence[str]) -> tuple[str, ...]:
    """The sites that a kernel of continuous ones moves itself, and does not leave to sweeps."""
    switches = plan.switches()
    spiked = switches.spiked if switches and plan.sweeps_spikes else []
    return tuple(name for name in sites if name not in plan.target.discrete and name not in spiked)


def _own_transition(
    kernel: Algorithm, plan: Plan, sites: tuple[str, ...], is_whole: bool
) -> Transition:
    name = type(kernel).__name__
    density = plan.require_gradient(name) if kernel.needs_gradient else plan.compiled.density
    if kernel.picks_sites or is_whole:
        transition = kernel.transition(replace(plan, sites=sites, density=density))
    else:
        block = Block.of(plan.target.unconstrained.spans, sites)
        conditional = Conditional(density, block, plan.example)
        view = replace(plan, sites=sites, density=conditional, example=block.take(plan.example))
        transition = WithinGibbs(conditional, kernel.transition(view))
        density = plan.compiled.density
    if kernel.interweaves and (moves := tailored_moves(plan.compiled, sites, density)):
        return Interweaving(transition, Composition(tuple(moves)))
    return transition


def own_part(transition: Any, kernel: Algorithm, has_discrete: bool) -> Any:
    """What the kernel built, inside what ``transition_for`` and warm-up made of it; or None."""
    match transition:
        case Interweaving(inner) | WithinGibbs(inner=inner) | Reparameterised(inner=inner):
            return own_part(inner, kernel, has_discrete)
        case Composition(parts=(_, *rest)) if has_discrete and not kernel.moves_discrete:
            return own_part(rest[0], kernel, False) if rest else None
    return transition
