"""A sampler for ``LKJCholesky`` that agrees with its ``log_prob``.

Beyond 2 × 2, torch's gives correlations that are too large: sd 0.46 for 0.41 at size 3 and
concentration 2. A proposal that does not follow its own density biases the chain.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributions import LKJCholesky


@contextmanager
def exact_lkj_draws() -> Iterator[None]:
    """Make ``LKJCholesky`` draw exactly, for the length of the context.

    It replaces the method, since the distribution may lie deep in a model or guide.
    """
    original = LKJCholesky.sample
    LKJCholesky.sample = _onion  # type: ignore[method-assign]
    try:
        yield
    finally:
        LKJCholesky.sample = original  # type: ignore[method-assign]


def _onion(self: LKJCholesky, sample_shape: Sequence[int] = ()) -> Tensor:
    """Draw a Cholesky factor by the onion method (Lewandowski et al., JMVA 100, 2009).

    Each row is normals and a chi, scaled to length 1.
    """
    concentration = self.concentration.detach().expand((*sample_shape, *self.batch_shape))
    rows_below = torch.arange(self.dim - 1, -1, -1).to(concentration)
    diagonal = (2 * torch._standard_gamma(concentration[..., None] + rows_below / 2)).sqrt()
    factor = torch.diag_embed(diagonal)
    factor = factor + torch.randn_like(factor).tril(-1)
    return factor / factor.square().sum(-1, keepdim=True).sqrt()
