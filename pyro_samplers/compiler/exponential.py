"""The matrix exponential, by scaling and squaring (Moler and Van Loan, SIAM Review 45, 2003).

The norm decides how often to square, so it is recorded as a loop rather than given a rule.
"""

import torch
from torch import Tensor

from .control.loops import repeat

_TERMS = 18  # of Taylor's series, which is then exact to rounding up to a norm of 1


def matrix_exp(x: Tensor) -> Tensor:
    if not x.numel():
        return x.clone()
    norms = x.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    halvings = norms.log2().ceil().nan_to_num(0, 0, 0).clamp(min=0)
    small, eye = x * 0.5**halvings, torch.eye(x.shape[-1], dtype=x.dtype)

    def add_term(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        series, order = carry
        return eye + small @ series / order, order - 1

    def square(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        power, left = carry
        return torch.where(left > 0, power @ power, power), left - 1

    series, _ = repeat(_TERMS, add_term, (eye.expand_as(x), x.new_tensor(_TERMS)))
    return repeat(halvings.max(), square, (series, halvings))[0]
