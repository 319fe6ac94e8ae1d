"""Notices a chain that stands still at the edge of a region too narrow for its steps.

Every chain then misses the same region, so R-hat and ESS look healthy.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..transitions import Stats

_MOVES_EXPECTED = 20  # in each stretch of draws that is judged
_STUCK_BELOW = 0.02  # of the moves expected
_TOLERATED_SHARE = 0.01  # of the stretches


def stuck_warnings(chains: Sequence[Stats], may_use_langevin: bool = False) -> list[str]:
    """Given each chain's statistics, with an entry for each draw."""
    is_stuck = np.concatenate([_stuck_stretches(stats) for stats in chains])
    if is_stuck.sum() <= max(_TOLERATED_SHARE * len(is_stuck), 1):
        return []
    other = ", or use Langevin, which shortens its steps there" if may_use_langevin else ""
    return [
        f"The chains stood still for {is_stuck.mean():.0%} of the run, so a narrow part of the "
        f"posterior, such as a funnel's neck, may be missed. Reparameterise{other}."
    ]


def _stuck_stretches(stats: Stats) -> np.ndarray:
    moves = np.asarray(stats.acceptance)
    if not moves.sum() > _MOVES_EXPECTED:
        return np.zeros(0, dtype=bool)
    length = int(np.ceil(_MOVES_EXPECTED / moves.mean()))
    sums = moves[: len(moves) // length * length].reshape(-1, length).sum(1)
    return sums < _STUCK_BELOW * length * moves.mean()
