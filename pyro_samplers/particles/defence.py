"""Widens a fitted proposal to a defensive mixture (Hesterberg, Technometrics 37, 1995).

With a share α of the prior in it, no weight exceeds the greatest likelihood over α.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from ..chains.rows import joined
from ..compiler import NotCompilable
from ..kernels import Plan
from ..kernels.weighing import Weighing
from ..proposals import Prior
from ..target import ModelError
from ..transitions import scalar
from ..transitions.independent import IndependentProposal, MixedProposal, StudentProposal
from ..transitions.modes import Mode
from .modes import ModeProposal
from .weights import is_uneven

_PILOT_DRAWS = 4096, 256  # native, and through torch
_EVEN_SHARE = 0.15  # of the weight, since a part may matter only where the pilot did not go
_UPDATES = 20
_WIDENING = 3.0


def defended(plan: Plan, fitted: Weighing, modes: Sequence[Mode]) -> Weighing:
    """Adds any other modes and, with those or uneven weights, heavy tails and a proper prior."""
    count = _PILOT_DRAWS[not plan.compiled.native]
    parts: list[Any] = [fitted.importance.proposal]
    if len(modes) > 1:
        parts.append(ModeProposal.among(modes, plan.example))
    if len(modes) > 1 or is_uneven(joined(list(fitted.draw(count))).log_weight):
        parts.append(_widened(parts[0]))
        with suppress(ModelError, NotCompilable):
            parts.append(plan.distribution_of(Prior(), Prior()))
    return fitted if len(parts) == 1 else mixture_of(plan, fitted, parts)


def mixture_of(plan: Plan, weighing: Weighing, parts: Sequence[IndependentProposal]) -> Weighing:
    """With the shares that best explain a weighted pilot, by EM (Cappé et al., arXiv:0710.4242)."""
    count = _PILOT_DRAWS[not plan.compiled.native]

    def mixed(shares: torch.Tensor) -> Weighing:
        return weighing.drawing_from(MixedProposal(tuple(parts), shares))

    alone = torch.eye(len(parts), dtype=torch.float64, device=plan.example.device)
    shares = even = alone.mean(0)
    states, log_weights = joined(list(mixed(even).draw(count)))
    possible = log_weights > -math.inf
    if not possible.any():
        return weighing.drawing_from(parts[0])
    positions, weights = states.position[possible], log_weights[possible].softmax(0)
    log_densities = -torch.stack([mixed(one).at(positions).log_weight for one in alone], 1)
    for _ in range(_UPDATES):
        shares = weights @ (shares.log() + log_densities).softmax(1)
    return mixed(shares.lerp(even, _EVEN_SHARE))


def _widened(proposal: StudentProposal) -> StudentProposal:
    """A Cauchy distribution, wider than the Student-t."""
    student = proposal.student
    return proposal._replace(
        student=student.reshaped(df=scalar(1), width=_WIDENING * student.width)
    )
