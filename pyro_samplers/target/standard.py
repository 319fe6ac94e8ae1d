"""Where a distribution lies on the unconstrained scale, and how wide it is there."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro import distributions as dist
from torch import Tensor
from torch.distributions import (
    AffineTransform,
    ExpTransform,
    Independent,
    MixtureSameFamily,
    SigmoidTransform,
    TransformedDistribution,
    constraints,
)

from .constraints.edges import log_sticks_left, sums_to_the_end
from .constraints.supports import declared_support, elementary, hides_its_support

#: Each is its ``loc`` plus its ``scale`` times a fixed distribution.
_LOCATION_SCALE = (
    torch.distributions.Cauchy,
    torch.distributions.Gumbel,
    torch.distributions.Laplace,
    torch.distributions.Normal,
    torch.distributions.StudentT,
    dist.Logistic,
    dist.SoftLaplace,
)


class Standard(NamedTuple):
    """A location and a scale, with x = loc + scale z.

    They need only be roughly right, since a Metropolis test follows.
    """

    loc: Tensor
    scale: Tensor
    is_factor: bool = False  #: the scale is a lower triangular matrix
    is_tied: bool = False  #: each parameter may move both the location and the scale

    @property
    def widths(self) -> Tensor:
        """Each element's scale, given the elements before it."""
        return self.scale.diagonal(dim1=-2, dim2=-1) if self.is_factor else self.scale

    def inverse(self, x: Tensor) -> Tensor:
        offset, scale = x - self.loc.double(), self.scale.double()
        if not self.is_factor:
            return offset / scale
        solve = partial(torch.linalg.solve_triangular, scale, upper=False)
        if scale.dim() == 2:  # one factor for a whole plate takes one solve
            z = solve(offset.reshape(-1, x.shape[-1]).mT).mT
        else:  # one for each factor, however many rows share it
            z = offset[..., None, :] @ solve(torch.eye(x.shape[-1]).to(scale)).mT
        return z.reshape(x.shape)

    def forward(self, z: Tensor) -> Tensor:
        scale = self.scale.double()
        offset = (z[..., None, :] @ scale.mT)[..., 0, :] if self.is_factor else scale * z
        return self.loc.double() + offset


def standard_of(fn: Any) -> Standard | None:
    """A distribution's location and scale, or None for a family that is not known here."""
    if isinstance(fn, _LOCATION_SCALE):
        return Standard(fn.loc, fn.scale)
    if isinstance(fn, torch.distributions.MultivariateNormal | dist.MultivariateStudentT):
        return Standard(fn.loc, fn._unbroadcasted_scale_tril, is_factor=True)
    if isinstance(fn, torch.distributions.Gamma):
        return _of_log_ratio(fn.concentration / fn.rate, fn.concentration)
    if isinstance(fn, dist.InverseGamma):
        return _of_log_ratio(fn.rate / fn.concentration, fn.concentration)
    if isinstance(fn, torch.distributions.Beta):
        a, b = fn.concentration1, fn.concentration0
        return _of_log_ratio(a / b, a, b)
    if isinstance(fn, torch.distributions.Dirichlet):  # each break of the stick is a Beta
        a, b = fn.concentration[..., :-1], sums_to_the_end(fn.concentration[..., 1:])
        return _of_log_ratio(a / b * log_sticks_left(a).exp(), a, b)
    if isinstance(fn, torch.distributions.HalfNormal | torch.distributions.HalfCauchy):
        return Standard(fn.scale.log(), torch.ones_like(fn.scale))
    if isinstance(fn, torch.distributions.Exponential):
        return Standard(-fn.rate.log(), torch.ones_like(fn.rate))
    if isinstance(fn, torch.distributions.Weibull):
        return Standard(fn.scale.log(), 1 / fn.concentration, is_tied=True)
    if isinstance(fn, torch.distributions.VonMises):  # its coordinate is an offset from the mean
        return Standard(torch.zeros_like(fn.loc), (1 + fn.concentration).rsqrt())
    if isinstance(fn, torch.distributions.LKJCholesky):
        width = (1 + 2 * fn.concentration[..., None]).rsqrt()
        return Standard(torch.zeros_like(width), width)
    if isinstance(fn, Independent) or _is_linked(fn):
        return standard_of(fn.base_dist)
    parts = fn.component_distribution if isinstance(fn, MixtureSameFamily) else fn
    return _of_real(fn) if elementary(declared_support(parts)) is constraints.real else None


def _of_real(fn: Any) -> Standard | None:
    steps = fn.transforms if isinstance(fn, TransformedDistribution) else ()
    if len(steps) == 1 and isinstance(step := steps[0], AffineTransform):
        base = None if hides_its_support(fn) else standard_of(fn.base_dist)
        if base and not base.is_factor:
            return Standard(step.loc + step.scale * base.loc, (step.scale * base.scale).abs())
    with suppress(AttributeError, NotImplementedError):
        return Standard(fn.mean, fn.variance.sqrt())
    return None


def _is_linked(fn: Any) -> bool:
    """Whether a distribution's unconstrained value is its base's value, as for a log-normal."""
    steps = fn.transforms if isinstance(fn, TransformedDistribution) else ()
    return len(steps) == 1 and isinstance(steps[0], ExpTransform | SigmoidTransform)


def _of_log_ratio(mode: Tensor, *shapes: Tensor) -> Standard:
    """The location and scale of the logarithm of a Gamma, or of a ratio of two.

    The logarithm of a Gamma(a) has variance ψ'(a), which is near 1/a + 1/a².
    """
    variance: Any = sum((1 + 1 / shape) / shape for shape in shapes)
    return Standard(mode.log(), variance.sqrt(), is_tied=True)
