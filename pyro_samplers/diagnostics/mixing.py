"""Whether chains have mixed, by estimates quick enough for every run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtri

from ..target import listed
from .history import History

_BATCHES = 10  # in each chain
_LEAST_DRAWS = 40
_HEALTHY_TIME = 2.5  # an autocorrelation time that must not raise a false alarm
_SEPARATE_R_HAT = 3.0
_FALSE_ALARMS = 1e-3


def mixing_concerns(
    histories: Sequence[History], count: int, discrete: Sequence[str] = ()
) -> list[str]:
    """Split R-hat and ESS, of the coordinates and of their spreads, beyond what chance explains."""
    if min(len(history.kept(count)) for history in histories) < _LEAST_DRAWS:
        return []
    chains, sites = [history.positions(count) for history in histories], histories[0].sites
    rows = min(map(len, chains)) // _BATCHES * _BATCHES
    draws = np.stack([chain[:rows].T for chain in chains], axis=1)  # column, chain, draw
    stuck = (draws.min(2) == draws.max(2)).any(1)
    if discrete:  # its value may be all but certain
        stuck &= ~np.isin(sites, discrete)
    if stuck.any():
        return [
            f"A chain never moved at {_named(sites, stuck)}. Give it more warm-up, a smaller step, "
            "or a proposal that covers the posterior."
        ]
    times = _batch_times(draws)
    many = 2 * len(sites) / _FALSE_ALARMS

    def by_chance(batches: int) -> float:
        freedom = batches * len(chains) - 1
        return _HEALTHY_TIME * chdtri(freedom, 1 / many) / freedom

    found = []
    r_hat = np.sqrt(1 + (times[2] - 1) / (rows // 2))
    if (apart := (r_hat > 1.01) & (times[2] > by_chance(2))).any():
        if r_hat.max() > _SEPARATE_R_HAT:  # so large that the figures mean nothing
            return [
                f"R-hat is over 3 at {_named(sites, apart)}: the chains are far apart. Look for "
                "swapped labels, a latent that nothing constrains, or several modes, which need "
                "Tempered."
            ]
        found.append(
            f"R-hat is about {r_hat.max():.2f} at {_named(sites, apart)}: the draws have not "
            "converged. Try more warm-up and draws, and look for several modes or a funnel."
        )
    ess = len(chains) * rows / np.maximum(times[_BATCHES], 1)
    if (few := (ess < 100 * len(chains)) & (times[_BATCHES] > by_chance(_BATCHES))).any():
        found.append(
            f"The effective sample size is about {ess.min():.0f} at {_named(sites, few)}. "
            "Draw more, raise thinning, or reparameterise."
        )
    return found


def _batch_times(draws: np.ndarray) -> dict[int, np.ndarray]:
    """Autocorrelation times from the means of 2 and of ``_BATCHES`` batches in each chain."""
    columns, chains, rows = draws.shape
    sample = np.sort(draws[:, :, :: rows // 16 + 1].reshape(columns, -1))
    low, middle, high = sample[:, np.arange(1, 4) * sample.shape[1] // 4].T[:, :, None, None]
    offsets = draws - middle
    bounded = offsets / (np.abs(offsets) + 2 * (high - low) + 1e-300)  # much as ranks are
    series = np.stack([bounded, np.abs(bounded)]).reshape(2, columns, chains * _BATCHES, -1)
    means = series.mean(-1)
    total = np.einsum("ijkl,ijkl->ij", series, series) / (chains * rows) - means.mean(-1) ** 2
    times = {}
    for batches in (2, _BATCHES):
        between = means.reshape(2, columns, chains * batches, -1).mean(-1)
        within = np.maximum(total - between.var(-1), 1e-12)
        times[batches] = (rows / batches * between.var(-1, ddof=1) / within).max(0)
    return times


def _named(sites: np.ndarray, chosen: np.ndarray) -> str:
    return listed(dict.fromkeys(sites[chosen].tolist()))
