"""Multinomial counts whose total differs from row to row, which torch and Pyro cannot draw."""

from __future__ import annotations

from typing import Any

import torch
from pyro.distributions import DirichletMultinomial
from torch import Tensor
from torch.distributions import Dirichlet, Multinomial

from .batched import sample_in_vmap


def totals_by_row(fn: Any, data: Tensor | None) -> Tensor | None:
    """Each row's total, if ``fn`` is of counts and its own sampler would not keep them.

    Both densities take the totals from the data. So models leave ``total_count`` at 1, or give
    the largest total.
    """
    if not isinstance(fn, Multinomial | DirichletMultinomial):
        return None
    totals = declared = torch.as_tensor(fn.total_count)
    if data is not None:
        observed = data.sum(-1).double().nan_to_num()
        if declared.max() in (1, observed.max()) and observed.max() > 0:
            totals = torch.where(observed > 0, observed, declared.to(observed))
    return None if (totals == declared.max()).all() else totals


def sample_counts(fn: Any, totals: Tensor, shape: torch.Size, zero: Tensor | None) -> Tensor:
    """Draw each category's binomial share of what the earlier ones left."""
    if isinstance(fn, Multinomial):
        probs = fn.probs.expand(shape)
    else:
        shares = Dirichlet(fn.concentration.expand(shape))
        probs = shares.sample() if zero is None else sample_in_vmap(shares, zero)
    remaining = probs.double().flip(-1).cumsum(-1).flip(-1)
    left, counts = totals.to(remaining).expand(shape[:-1]), []
    for chance in (probs / remaining).nan_to_num().unbind(-1):
        counts.append(torch.binomial(left, chance))
        left = left - counts[-1]
    return torch.stack(counts, -1).to(probs.dtype)
