"""The walks that a model's structure calls for: into a funnel, and around a circle."""

from __future__ import annotations

from collections.abc import Collection

from ..chains.problem import Problem
from ..geometry import Transform
from ..target import ModelTarget
from ..target.angles import Angles
from ..target.hierarchy import Hierarchy
from ..transitions import Block, Density, Metropolis, WalkMove
from ..transitions.tailored import ChartDensity, InChart

_MOST_WALKED_APART = 4


def tailored_moves(problem: Problem, sites: Collection[str], density: Density) -> list[InChart]:
    """Build a Metropolis walk for each of ``sites`` that needs one. Most models have none."""
    target, example, moves = problem.target, problem.examples[0], []
    if not isinstance(target, ModelTarget):
        return []
    for coordinates in Hierarchy(target, sites, example), Angles(target, sites):
        if names := coordinates.walked:
            maps = coordinates.forward, coordinates.inverse
            transform = Transform(*map(problem.prepare_of_position, maps))
            for walked in _groups(names, coordinates.is_tied):
                walk = WalkMove.learning(Block.of(target.unconstrained.spans, walked), example)
                moves.append(InChart(transform, Metropolis(ChartDensity(density, transform), walk)))
    return moves


def _groups(names: list[str], is_tied: bool) -> list[list[str]]:
    """Give a few sites a walk each, since one scale may be free where another is held down."""
    if len(names) > _MOST_WALKED_APART or len(names) == 1:
        return [names]
    return [[name] for name in names] + ([names] if is_tied else [])
