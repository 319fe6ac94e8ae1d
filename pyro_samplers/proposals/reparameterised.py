"""The walks that a model's structure calls for: into a funnel, and around a circle."""

from __future__ import annotations

from collections.abc import Collection

from ..chains.compiled_model import CompiledModel
from ..geometry import Transform
from ..target import ModelTarget
from ..target.angles import Angles
from ..target.hierarchy import Hierarchy
from ..transitions import Block, Density, Metropolis, WalkMove
from ..transitions.reparameterised import Reparameterised, TransformedDensity

_MOST_WALKED_APART = 4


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
                moves.append(
                    Reparameterised(
                        transform, Metropolis(TransformedDensity(density, transform), walk)
                    )
                )
    return moves


def _groups(names: list[str], is_tied: bool) -> list[list[str]]:
    """Give a few sites a walk each, since one scale may be free where another is held down."""
    if len(names) > _MOST_WALKED_APART or len(names) == 1:
        return [names]
    return [[name] for name in names] + ([names] if is_tied else [])
