"""Keeps ``GaussianHMM`` from the noise scales at which its arithmetic breaks down.

Its log density is a difference of terms the size of (data / scale)², so that rounding gives false
peaks at tiny scales. The true density levels off long before, so it is taken at a floor instead.
"""

import copy
from typing import Any

import torch
from pyro.distributions import GaussianHMM, MultivariateNormal, Normal
from pyro.ops import gaussian
from torch import Tensor

# The least variance, over the data's sum of squares. Rounding is then about a tenth of a nat.
_FLOOR = 128 * torch.finfo(torch.float64).eps
_log_prob = GaussianHMM.log_prob


def matrix_and_mvn_to_gaussian(matrix: Tensor, noise: Any) -> Any:
    """Pyro's function, with a note of its arguments on the result."""
    result = gaussian.matrix_and_mvn_to_gaussian(matrix, noise)
    result.source = matrix, noise
    return result


def floored_log_prob(hmm: Any, value: Tensor) -> Tensor:
    """``GaussianHMM.log_prob`` in float64, with every noise variance raised to its floor."""
    if not (hasattr(hmm._trans, "source") and hasattr(hmm._obs, "source")):
        return _log_prob(hmm, value)
    (transition, drift), (observation, error) = hmm._trans.source, hmm._obs.source
    dtype = torch.promote_types(value.dtype, drift.mean.dtype)
    transition, observation, value = transition.double(), observation.double(), value.double()
    with torch.no_grad():
        squares = (value - error.mean).square().sum(-2, keepdim=True)
        seen = _visibility(transition, observation / squares.sqrt()[..., None, :], value.shape[-2])
        state_floor = torch.where(seen > 0, _FLOOR * value.shape[-2] / seen, 0.0)
    hmm, start = copy.copy(hmm), hmm._init
    parts = start.log_normalizer, start.info_vec, start.precision
    hmm._init = gaussian.Gaussian(*(part.double() for part in parts))
    hmm._trans = gaussian.matrix_and_mvn_to_gaussian(transition, _raised(drift, state_floor))
    hmm._obs = gaussian.matrix_and_mvn_to_gaussian(observation, _raised(error, _FLOOR * squares))
    return _log_prob(hmm, value).to(dtype)


def _visibility(transition: Tensor, observation: Tensor, steps: int) -> Tensor:
    """For each state, the sum over time of its squared effect on the observations.

    This diagonal of the observability Gramian converts the data's scale to each state's units.
    """
    gramian = (observation @ observation.mT).mean(-3, keepdim=True)
    power = transition.mean(-3, keepdim=True) if transition.dim() > 2 else transition
    for _ in range((steps - 1).bit_length()):
        # Under exponential growth the last state is the large one, and it is seen only once.
        growth = power.diagonal(dim1=-2, dim2=-1).abs().amax(-1).clamp(min=1.0)
        power = power / growth[..., None, None]
        gramian = gramian + power @ gramian @ power.mT
        power = power @ power
    return gramian.diagonal(dim1=-2, dim2=-1)


def _raised(noise: Any, least_variance: Tensor) -> Any:
    loc, least = noise.mean.double(), least_variance.sqrt()
    if isinstance(noise, torch.distributions.Independent):
        scale = noise.base_dist.scale.double()
        return Normal(loc, torch.where(scale < 0, scale, scale.maximum(least))).to_event(1)
    factor = noise._unbroadcasted_scale_tril.double()
    diagonal = factor.diagonal(dim1=-2, dim2=-1)
    lack = torch.where(diagonal < 0, 0.0, least - diagonal).clamp(min=0)
    return MultivariateNormal(loc, scale_tril=factor + lack.diag_embed())
