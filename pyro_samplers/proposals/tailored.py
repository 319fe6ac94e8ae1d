"""The walks that a model's structure calls for: into a funnel, and around a circle."""

from __future__ import annotations

from collections.abc import Collection

from ..chains.problem import Problem
from ..target import ModelTarget
from ..target.angles import Angles
from ..target.hierarchy import Hierarchy
from ..transitions import Block, WalkMove
from ..transitions.tailored import ChartMove

_MOST_WALKED_APART = 4


def tailored_moves(problem: Problem, sites: Collection[str]) -> list[ChartMove]:
    """For those of ``sites`` that need any. Most models have none."""
    target, example, moves = problem.target, problem.examples[0], []
    if not isinstance(target, ModelTarget):
        return []
    for coordinates in Hierarchy(target, sites, example), Angles(target, sites):
        if names := coordinates.walked:
            maps = [
                problem.prepare_of_position(f) for f in (coordinates.chart, coordinates.inverse)
            ]
            for walked in _groups(names, coordinates.is_tied):
                block = Block.of(target.unconstrained.spans, walked)
                moves.append(ChartMove(WalkMove.learning(block, example), *maps))
    return moves


def _groups(names: list[str], is_tied: bool) -> list[list[str]]:
    """One scale may be free where another is held down, so a few each have their own step."""
    if len(names) > _MOST_WALKED_APART or len(names) == 1:
        return [names]
    return [[name] for name in names] + ([names] if is_tied else [])
