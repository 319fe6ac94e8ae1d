"""Arithmetic on log weights."""

from __future__ import annotations

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from .. import options

_HARMLESS_WEIGHT = 5.0  # times the mean


def effective_size(log_weights: Tensor) -> float:
    """(Σw)² / Σw²."""
    return float(1 / log_weights.softmax(0).square().sum())


def is_uneven(log_weights: Tensor) -> bool:
    """Whether some weight is so far above the mean that their tail may be heavy."""
    return float(log_weights.max()) > log_mean(log_weights) + math.log(_HARMLESS_WEIGHT)


def log_mean(log_weights: Tensor) -> float:
    return float(log_weights.logsumexp(0)) - math.log(len(log_weights))


def ancestors(
    log_weights: Tensor, count: int, method: str, generator: torch.Generator | None = None
) -> Tensor:
    """Indices in proportion to the weights (Douc, Cappé and Moulines, arXiv:cs/0507025)."""
    options.one_of("method", method, ("systematic", "stratified", "multinomial"))
    levels = torch.rand(
        1 if method == "systematic" else count, dtype=torch.float64, generator=generator
    )
    if method != "multinomial":
        levels = (torch.arange(count) + levels) / count
    sums = log_weights.softmax(0).cumsum(0)
    # A level in (0, 1] never lands on a weight of zero.
    return torch.searchsorted(sums, (1 - levels).clamp(min=1e-300).to(sums.device) * sums[-1])


def ancestors_by_island(log_weights: Tensor, islands: Tensor) -> tuple[Tensor, Tensor]:
    """Resample systematically within each island, and give each island's log mean weight.

    ``islands`` counts up from 0. An extinct one gets stand-ins, which will never count.
    """
    sizes = islands.bincount()
    firsts = sizes.cumsum(0) - sizes
    places = torch.arange(len(islands), device=islands.device) - firsts[islands]
    table = log_weights.new_full((len(sizes), int(sizes.max())), -math.inf)
    table[islands, places] = log_weights
    sums, offsets = table.softmax(1).cumsum(1), torch.rand_like(table[:, :1])
    steps = torch.arange(1, table.shape[1] + 1, device=table.device)
    picks = torch.searchsorted(sums, (steps - offsets) / sizes[:, None] * sums[:, -1:])
    rows = firsts[islands] + picks[islands, places]
    levels = table.logsumexp(1) - sizes.double().log()
    if (is_extinct := levels[islands] == -math.inf).any():
        rows[is_extinct] = ancestors(log_weights, int(is_extinct.sum()), "systematic")
    return rows, levels


def has_flat_top(log_weights: Tensor) -> bool:
    """Whether so many share the greatest weight that there is no tail to fit."""
    count = len(log_weights)
    return int((log_weights > log_weights.max() - 1e-5).sum()) >= max(
        min(count / 5, 3 * math.sqrt(count)) / 4, 5
    )


def pareto_smoothed(log_weights: Tensor) -> tuple[Tensor, float]:
    """ArviZ's smoothed log weights, with the same sum as before, and its k (arXiv:1507.02646)."""
    if has_flat_top(log_weights):
        return log_weights, -math.inf
    possible = log_weights > -math.inf
    if possible.sum() < 25:  # the tail would hold fewer than five
        return log_weights, math.inf
    import arviz  # it takes seconds

    given = log_weights[possible].numpy(force=True)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if arviz.__version__.startswith("0."):
            smoothed, k = arviz.psislw(given)
        else:
            from arviz_stats.base import array_stats

            smoothed, k = array_stats.psislw(-given)  # it expects log likelihoods
    shares = log_weights.new_tensor(smoothed).log_softmax(0)
    return log_weights.masked_scatter(possible, shares + log_weights.logsumexp(0)), float(k)
