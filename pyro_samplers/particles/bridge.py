"""Bridge sampling between particles and a density fitted to them (Meng and Wong, 1996).

For any q, r E_q[s] = E_p[1 - s] where s = f / (f + r Z q), with r draws from q for each particle.
Both are means of bounded terms, so the Z that solves this has a reliable standard error, which is
small wherever q resembles the posterior.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .result import Particles

_LEAST_OVERLAP = 0.02  # of at most 1. With less, a few terms make up each mean.


def bridge(
    result: Particles, at_particles: Tensor, at_fresh: Tensor, fresh_shares: Tensor
) -> tuple[float, float]:
    """The log evidence and its standard error, which is infinite if q is too poor.

    Args:
        at_particles: log f - log q at each particle.
        at_fresh: The same at independent draws from q.
        fresh_shares: How much each of those counts. They sum to one.
    """
    log_evidence, weights = result.log_evidence, result.weights
    ratio = len(at_fresh) / len(at_particles)
    for _ in range(100):
        rising = ratio * torch.sigmoid(at_fresh - (log_evidence + math.log(ratio)))
        falling = torch.sigmoid(log_evidence + math.log(ratio) - at_particles)
        up, down = float(fresh_shares @ rising), float(weights @ falling)
        if not min(up, down) > _LEAST_OVERLAP:
            return result.log_evidence, math.inf
        log_evidence += math.log(up / down)
        if abs(up / down - 1) < 1e-6:
            break
    fresh_variance = float((fresh_shares * (rising - up)).square().sum())
    error = float(result.expectation(lambda _: falling).standard_error)
    return log_evidence, math.sqrt(fresh_variance + error**2) / up
