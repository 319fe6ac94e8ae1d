"""Whether chains have mixed: by R-hat and ESS beyond what chance explains, and by their moves."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from ..chains.history import History, Subsample
from ..target import listed
from ..transitions import Stats
from .estimator import Estimator, estimate

_LEAST_DRAWS = 40
_LARGEST_R_HAT = 1.01
# For each chain, in the bulk and in the tails, where one long stay halves a healthy chain's ESS.
_LEAST_ESS = np.array([[100], [40]])
_SEPARATE_R_HAT = 1.5  # of four chains, one that overlaps no other gives this
_HEALTHY_TIME = 2.5  # an autocorrelation time that must not raise a false alarm
_FALSE_ALARMS = 1e-3  # for all the coordinates together
# By simulation, an estimate of ESS gains a degree of freedom with so many effective draws, once
# there are over a hundred. Until then it is as uncertain as the variance between half-chains.
_DRAWS_PER_FREEDOM = 25
_MOVES_EXPECTED = 20  # in each stretch of draws that is judged
_STUCK_BELOW = 0.02  # of the moves expected
_TOLERATED_STUCK = 0.01  # of the stretches


class _Findings(NamedTuple):
    """Each coordinate's figures, which are NaN unless beyond their limits and beyond chance."""

    sites: np.ndarray
    is_stuck: np.ndarray
    r_hat: np.ndarray
    bulk_ess: np.ndarray
    tail_ess: np.ndarray


def mixing_warnings(
    histories: Sequence[History], count: int, discrete: Collection[str], for_modes: str
) -> list[str]:
    """Warn of a high R-hat or a low ESS. ``for_modes`` is the kernel's remedy for several modes."""
    each = [
        _findings(chains, count, histories[0].sites)
        for chains in zip(*(history.subsamples for history in histories), strict=True)
        if min(len(chain.kept(count)) for chain in chains) >= _LEAST_DRAWS
    ]
    if not each:
        return []
    sites, is_stuck, r_hat, bulk_ess, tail_ess = map(np.concatenate, zip(*each, strict=True))

    def named(figures: np.ndarray) -> str:
        """The sites that have a figure, from the least."""
        chosen = figures.argsort()[: np.count_nonzero(~np.isnan(figures))]
        return listed(dict.fromkeys(sites[chosen])) if len(chosen) else ""

    # A discrete site's value may be all but certain.
    if stuck := [name for name in dict.fromkeys(sites[is_stuck]) if name not in discrete]:
        return [
            f"A chain never moved at {listed(stuck)}. Give it more warm-up, a smaller step, "
            "or a proposal that covers the posterior."
        ]
    found = []
    if apart := named(-r_hat):
        worst = np.nanmax(r_hat)
        figure = f"about {worst:.2f}" if worst <= 3 else "over 3"
        if worst > _SEPARATE_R_HAT and len(histories) > 1:  # so ESS means nothing
            return [
                f"R-hat is {figure} at {apart}: the chains are far apart. Look for "
                "swapped labels, a latent that nothing constrains, or several modes, which need "
                f"{for_modes}."
            ]
        found.append(
            f"R-hat is {figure} at {apart}: the draws have not converged. Try more "
            "warm-up and draws, and look for several modes or a funnel."
        )
    for ess, where in (bulk_ess, ""), (tail_ess, "in the tails "):
        if few := named(ess):
            return [
                *found,
                f"The effective sample size is about {np.nanmin(ess):.0f} {where}at {few}. "
                "Draw more, raise thinning, or reparameterise.",
            ]
    return found


def _findings(subsamples: Sequence[Subsample], count: int, sites: np.ndarray) -> _Findings:
    stride = max(each.stride for each in subsamples)  # a chain may have run past ``count``
    chains = [each.rows(count)[:: stride // each.stride] for each in subsamples]
    rows = min(map(len, chains))
    chains, size = [chain[:rows] for chain in chains], rows * len(chains)
    r_hat, *sizes = estimate(chains, Estimator.r_hat, Estimator.bulk_ess, Estimator.tail_ess)
    healthy = 1 + (_HEALTHY_TIME - 1) / stride

    def longest_by_chance(freedom: float) -> float:
        """The longest that chance makes a healthy autocorrelation time, in two tries a column."""
        return healthy * chdtri(freedom, _FALSE_ALARMS / (2 * len(r_hat))) / freedom

    between = 2 * len(chains) - 1
    # The variance between half-chains over that within them estimates the same time.
    largest = max(_LARGEST_R_HAT, np.sqrt(1 + (longest_by_chance(between) - 1) / (rows // 2)))
    freedom = max(between, size / healthy / _DRAWS_PER_FREEDOM - 4 - np.log(len(r_hat)))
    least = np.minimum(_LEAST_ESS * len(chains), size / longest_by_chance(freedom))
    return _Findings(
        sites[subsamples[0].columns],
        np.any([(chain == chain[0]).all(0) for chain in chains], axis=0),
        np.where(r_hat > largest, r_hat, np.nan),
        *np.where(sizes < least, sizes, np.nan),
    )


def stuck_warnings(chains: Sequence[Stats], may_use_langevin: bool = False) -> list[str]:
    """Warn of chains that stand still at the edge of a region too narrow for their steps.

    Every chain then misses the same region, so R-hat and ESS look healthy. Each chain's statistics
    have an entry for each draw.
    """
    is_stuck = np.concatenate([_stuck_stretches(stats) for stats in chains])
    if is_stuck.sum() <= max(_TOLERATED_STUCK * len(is_stuck), 1):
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
