"""Moves the parts of a transition into the coordinates that warm-up has learned."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..compiler import map_leaves
from ..geometry import Coordinates, Fit
from . import hooks
from .compose import Composition, RandomScan
from .ghmc import GeneralisedHMC
from .independent import IndependentMove, StudentProposal
from .mala import MALA
from .metropolis import Metropolis
from .moves import CrankNicolsonMove, WalkMove
from .nuts import NoUTurn
from .reparameterised import Interweaving, Reparameterised, TransformedDensity
from .resampling import Interleaved, Resampling
from .state import map_parts, scalar

_LONG_STEPS_ACCEPTED = 0.2


def takes_coordinates(part: Any, size: int) -> bool:
    """Whether a transition has a part that is free to move in any coordinates."""
    if type(part) is tuple or isinstance(
        part, Composition | RandomScan | Interweaving | Interleaved
    ):
        return any(takes_coordinates(inner, size) for inner in part)
    return _is_free(part, size)


def in_coordinates(part: Any, coordinates: Coordinates, fit: Fit, position: Tensor) -> Any:
    """Fit a transition, with each free part in the coordinates, and the others to ``fit``."""
    if not takes_coordinates(part, len(position)):
        return hooks.fitted(part, fit)
    if _is_free(part, len(position)):
        part = hooks.fitted(part, coordinates.fit)
        if coordinates.transform is None:
            return part
        transform = map_leaves(lambda x: x.to(position.device), coordinates.transform)
        density = TransformedDensity(part.density, transform)
        return Reparameterised(transform, part._replace(density=density))
    if isinstance(part, Interweaving) and isinstance(part.walks, Composition):
        # The walks now only have to lead out of a neck, so one at a time will do. Their steps are
        # too long for the bulk, as short ones would take hundreds of moves to leave a deep neck.
        walks = map_parts(part.walks.parts, WalkMove, _with_long_steps)
        part = part._replace(walks=RandomScan.of(walks, [1.0] * len(walks), position))
    part = tuple.__new__(type(part), [in_coordinates(x, coordinates, fit, position) for x in part])
    return part.fitted(fit) if isinstance(part, hooks.Fittable) else part


def _with_long_steps(walk: WalkMove) -> WalkMove:
    return walk._replace(epsilon=walk.epsilon._replace(target=scalar(_LONG_STEPS_ACCEPTED)))


def _is_free(part: Any, size: int) -> bool:
    """Whether it moves the whole position, and knows no more of it than warm-up tells it."""
    match part:
        case GeneralisedHMC() | MALA() | NoUTurn():
            return part.learns_metric and not part.is_diagonal
        case Metropolis(move=move) | Resampling(move=move) | IndependentMove(move, None):
            return _is_free(move, size)
        case WalkMove(learns=True) | CrankNicolsonMove() | StudentProposal():
            return part.block.spans == ((0, size),)
    return False
