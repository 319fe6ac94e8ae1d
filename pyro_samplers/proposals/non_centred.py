"""The non-centred walk, for a model in which one latent sets the scale of another."""

from __future__ import annotations

from ..target import ModelTarget
from ..target.hierarchy import Hierarchy
from ..transitions import Transition
from ..transitions.non_centred import NonCentredMove
from .base import Scope
from .random_walk import RandomWalk


def non_centred_walks(scope: Scope) -> tuple[Transition, ...]:
    """One, or none if the model has no use for it."""
    problem = scope.problem
    if not isinstance(problem.target, ModelTarget):
        return ()
    hierarchy = Hierarchy(problem.target, scope.sites, problem.examples[0])
    if not hierarchy.drivers:
        return ()
    walk = RandomWalk().move(scope._replace(sites=tuple(hierarchy.drivers)))
    maps = map(problem.prepare_of_position, (hierarchy.standardise, hierarchy.restore))
    return (scope.rule(NonCentredMove(walk, *maps)),)
