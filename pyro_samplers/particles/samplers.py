"""Draws that torch's own samplers cannot make: under ``vmap``, or of counts with unequal totals."""

from __future__ import annotations

from typing import Any

import torch
from pyro.distributions import DirichletMultinomial
from torch import Tensor
from torch.distributions import Beta, Dirichlet, Distribution, Independent, Multinomial
from torch.overrides import TorchFunctionMode

_FILLS = {"normal_", "uniform_", "exponential_", "cauchy_", "geometric_", "log_normal_"}


def sample_in_vmap(fn: Distribution, zero: Tensor) -> Tensor:
    """``fn.sample()``, different in each row. ``zero`` is batched."""
    while isinstance(fn, Independent):
        fn = fn.base_dist
    # Their samplers go through an autograd function, which vmap refuses.
    if type(fn).rsample is Dirichlet.rsample:
        return torch._sample_dirichlet(fn.concentration)  # type: ignore[attr-defined]
    if type(fn).rsample is Beta.rsample:
        return sample_in_vmap(fn._dirichlet, zero)[..., 0]  # type: ignore[attr-defined]
    if not type(fn).__module__.startswith(("torch.", "pyro.")):
        return fn.sample()
    with BatchedFills(zero):
        return fn.sample()


class BatchedFills(TorchFunctionMode):
    """Torch's samplers use the result of ``empty(shape).normal_()``, which must be a batch."""

    def __init__(self, zero: Tensor) -> None:
        super().__init__()
        self._zero = zero

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _FILLS:
            args = (args[0] + self._zero.to(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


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
