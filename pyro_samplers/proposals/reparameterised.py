"""The moves in other coordinates that a model's structure calls for.

Walks lead into a funnel or around a circle. Sweeps free a discrete site that sets the location or
scale of a continuous one.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from ..chains.compiled_model import CompiledModel
from ..geometry import Transform
from ..target import ModelTarget
from ..target.discrete.switches import Switches
from ..target.reparameterisations import Angles, Hierarchy
from ..transitions import Block, Composition, Density, Metropolis, WalkMove
from ..transitions.reparameterised import Reparameterised, TransformedDensity, TransformedTerms
from ..transitions.state import parts_of
from ..transitions.sweep import Sweep
from ..transitions.windows import Continuous
from .discrete import DerivedModel, default_sweeps, sweep_of

_MOST_WALKED_APART = 4
_MOST_UPDATED_SINGLY = 32  # each takes a whole evaluation, which only a spike is worth


def tailored_moves(
    compiled: CompiledModel, sites: Collection[str], density: Density
) -> list[Reparameterised]:
    """Build a Metropolis walk for each of ``sites`` that needs one. Most models have none."""
    target, example, moves = compiled.target, compiled.examples[0], []
    if not isinstance(target, ModelTarget):
        return []
    for coordinates in Hierarchy(target, sites, example), Angles(target, sites):
        if names := coordinates.walked:
            maps = coordinates.forward, coordinates.inverse
            transform = Transform(*map(compiled.prepare_of_position, maps))
            for walked in _groups(names, coordinates.is_tied):
                walk = WalkMove.learning(Block.of(target.unconstrained.spans, walked), example)
                inner = Metropolis(TransformedDensity(density, transform), walk)
                moves.append(Reparameterised(transform, inner))
    return moves


def _groups(names: list[str], is_tied: bool) -> list[list[str]]:
    """Give a few sites a walk each, since one scale may be free where another is held down."""
    if len(names) > _MOST_WALKED_APART or len(names) == 1:
        return [names]
    return [[name] for name in names] + ([names] if is_tied else [])


def standardised_sweeps(
    compiled: CompiledModel, switches: Switches, discrete: Sequence[str], continuous: Sequence[str]
) -> Reparameterised | None:
    """Build sweeps of the given sites with the standardised values held fixed, if any needs one."""
    discrete = [name for name in discrete if name in switches.switching]
    if not discrete and not continuous:
        return None
    transform = Transform(*map(compiled.prepare_of_position, (switches.forward, switches.inverse)))
    start = transform.inverse(compiled.examples[0])[0].nan_to_num(0.0, 0.0, 0.0)
    start = torch.where(compiled.target.is_discrete, start, start.clamp(-2, 2))
    density = TransformedDensity(compiled.density, transform)
    terms = TransformedTerms(compiled.terms, transform)
    view = DerivedModel(compiled.target, density, terms, [start], compiled.independent_groups)
    sweeps = default_sweeps(view, discrete).parts
    if continuous:
        block = Block.of(compiled.target.unconstrained.spans, continuous)
        sweeps += (sweep_of(view, list(continuous), Continuous.learning(block.take(start)), row=1),)
    singles = sum(sweep.singles for sweep in parts_of(sweeps, Sweep))
    if singles > _MOST_UPDATED_SINGLY and not switches.spiked:
        return None
    return Reparameterised(transform, Composition(sweeps))
