"""Maps from unconstrained space onto supports, with their Jacobians.

They agree with ``biject_to`` wherever that is defined, so that unconstrained values mean what they
mean to NUTS, but take fewer operations and can tell when a value is out of reach.
"""

import math
from typing import Any

import torch
from pyro.distributions.constraints import corr_matrix
from torch import Tensor
from torch.distributions import biject_to
from torch.nn.functional import softplus

from ...compiler import resolution
from .membership import contains


class Bijection:
    """A map from unconstrained space onto a support. This base class is the identity."""

    @property
    def edge_rates(self) -> tuple[int, int]:
        """The rates at which a value nears the edges that it rounds to.

        Far down and far up, it is about exp(-rate |free|) from one.

        Zero where it never does, or where that loses no mass.
        """
        return 0, 0

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor | None]:
        """The value, and terms that sum to the log Jacobian (None for zero), batch first."""
        return free, None

    def inverse(self, value: Tensor) -> Tensor:
        """The unconstrained value, which means nothing where ``reaches`` is false."""
        return value

    def reaches(self, value: Tensor, free: Tensor) -> Tensor:
        """Whether all of ``value`` is in the support, given ``free = inverse(value)``."""
        return (free.abs() < math.inf).all()

    def free_shape(self, shape: torch.Size) -> torch.Size:
        return shape


IDENTITY = Bijection()


class Above(Bijection):
    def __init__(self, lower: Any) -> None:
        self.lower = lower
        self.shifts = isinstance(lower, Tensor) or lower != 0

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        return (free.exp() + self.lower if self.shifts else free.exp()), free

    def inverse(self, value: Tensor) -> Tensor:
        return (value - self.lower if self.shifts else value).log()


class Below(Bijection):
    def __init__(self, upper: Any) -> None:
        self.upper = upper

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        return self.upper - free.exp(), free

    def inverse(self, value: Tensor) -> Tensor:
        return (self.upper - value).log()


def fraction_of(free: Tensor) -> Tensor:
    """The logistic function, kept from rounding to 0 or 1."""
    return free.sigmoid().clamp(torch.finfo(free.dtype).tiny, 1 - resolution(free.dtype))


class Between(Bijection):
    def __init__(self, lower: Any, upper: Any) -> None:
        self.lower, self.upper = lower, upper

    @property
    def edge_rates(self) -> tuple[int, int]:
        return int(torch.as_tensor(self.lower).any()), 1

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        fraction, log_slope = fraction_of(free), free - 2 * softplus(free, threshold=40)
        width = self.upper - self.lower
        if isinstance(width, Tensor):
            # Bounds that have crossed give NaN, and so a rejection.
            return self.lower + width * fraction, log_slope + width.log()
        if (self.lower, width) == (0, 1):
            return fraction, log_slope
        return self.lower + width * fraction, log_slope + math.log(width)

    def inverse(self, value: Tensor) -> Tensor:
        return (value - self.lower).log() - (self.upper - value).log()


class OpenEnded(Bijection):
    """The bijection onto an interval whose bounds are tensors that may be infinite in places."""

    def __init__(self, lower: Any, upper: Any) -> None:
        lower, upper = torch.as_tensor(lower), torch.as_tensor(upper)
        self.has_lower, self.has_upper = lower > -math.inf, upper < math.inf
        # Finite stand-ins keep NaN out of the gradient of the cases that are not chosen.
        finite_upper = torch.where(self.has_upper, upper, 0.0)
        lower = torch.where(self.has_lower, lower, finite_upper - 1)
        upper = torch.where(self.has_upper, upper, lower + 1)
        self.cases = (Between(lower, upper), Above(lower), Below(upper))

    def _choose(self, between: Tensor, above: Tensor, below: Tensor, neither: Any) -> Tensor:
        return torch.where(
            self.has_lower,
            torch.where(self.has_upper, between, above),
            torch.where(self.has_upper, below, neither),
        )

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        (between, log_slope), (above, _), (below, _) = (case.forward(free) for case in self.cases)
        return self._choose(between, above, below, free), self._choose(log_slope, free, free, 0.0)

    def inverse(self, value: Tensor) -> Tensor:
        between, above, below = (case.inverse(value) for case in self.cases)
        return self._choose(between, above, below, value)


def wrap_angle(angle: Tensor) -> Tensor:
    return angle - math.tau * torch.floor(angle / math.tau + 0.5)


class Circle(Bijection):
    """The bijection onto angles in [-pi, pi).

    It cuts the circle open opposite ``centre``, where the prior has least mass.
    """

    def __init__(self, centre: Tensor) -> None:
        self.centre = centre
        self.offset = Between(-math.pi, math.pi)

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        offset, log_slope = self.offset.forward(free)
        return wrap_angle(self.centre + offset), log_slope

    def inverse(self, value: Tensor) -> Tensor:
        return self.offset.inverse(wrap_angle(value - self.centre))

    def reaches(self, value: Tensor, free: Tensor) -> Tensor:
        return super().reaches(value, free) & (value.abs() <= math.pi).all()


class CheckedByRoundTrip(Bijection):
    def reaches(self, value: Tensor, free: Tensor) -> Tensor:
        error = (self.forward(free)[0] - value).abs()
        return super().reaches(value, free) & (error <= 1e-4 * (1 + value.abs())).all()


class LowerCholesky(CheckedByRoundTrip):
    """The bijection onto lower triangular matrices with a positive diagonal, row by row."""

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        side = math.isqrt(2 * free.shape[-1])
        steps = torch.arange(side, device=free.device)
        row_starts = steps * (steps + 1) // 2
        log_diagonal = free[..., row_starts + steps]
        below = free[..., row_starts[:, None] + steps].tril(-1)
        return below + log_diagonal.exp().diag_embed(), log_diagonal

    def inverse(self, value: Tensor) -> Tensor:
        rows, columns = torch.tril_indices(*value.shape[-2:], device=value.device)
        log_diagonal = value.diagonal(dim1=-2, dim2=-1).log()
        return (value.tril(-1) + log_diagonal.diag_embed())[..., rows, columns]

    def free_shape(self, shape: torch.Size) -> torch.Size:
        return shape[:-2] + (shape[-1] * (shape[-1] + 1) // 2,)


class PositiveDefinite(LowerCholesky):
    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        factor, log_diagonal = super().forward(free)
        powers = torch.arange(factor.shape[-1] + 1, 1, -1, dtype=free.dtype, device=free.device)
        return factor @ factor.mT, powers * log_diagonal + math.log(2)

    def inverse(self, value: Tensor) -> Tensor:
        return super().inverse(torch.linalg.cholesky_ex(value).L)


class Transformed(CheckedByRoundTrip):
    """A bijection followed by torch transforms."""

    def __init__(self, first: Bijection, transforms: list[Any], batch_dims: int) -> None:
        self.first, self.transforms, self.batch_dims = first, transforms, batch_dims

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor | None]:
        value, log_jacobian = self.first.forward(free)
        for transform in self.transforms:
            previous, value = value, transform(value)
            terms = transform.log_abs_det_jacobian(previous, value)
            if log_jacobian is not None:
                terms = per_batch(terms, self.batch_dims) + per_batch(log_jacobian, self.batch_dims)
            log_jacobian = terms
        return value, log_jacobian

    def inverse(self, value: Tensor) -> Tensor:
        for transform in reversed(self.transforms):
            value = transform.inv(value)
        return self.first.inverse(value)

    def free_shape(self, shape: torch.Size) -> torch.Size:
        for transform in reversed(self.transforms):
            shape = torch.Size(transform.inverse_shape(shape))
        return self.first.free_shape(shape)


class Checked(Bijection):
    """A bijection whose log Jacobian is minus infinity where a user's constraint is not met."""

    def __init__(self, onto: Bijection, support: Any, batch_dims: int, dtype: torch.dtype) -> None:
        self.onto, self.support, self.batch_dims, self.dtype = onto, support, batch_dims, dtype

    @property
    def edge_rates(self) -> tuple[int, int]:
        return self.onto.edge_rates

    def forward(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value, log_jacobian = self.onto.forward(free)
        inside = contains(self.support, value.detach()).expand(value.shape)
        terms = per_batch(torch.where(inside, 0.0, -math.inf), self.batch_dims)
        if log_jacobian is None:
            return value, terms
        dims = min(terms.dim(), log_jacobian.dim())
        return value, per_batch(terms, dims) + per_batch(log_jacobian, dims)

    def inverse(self, value: Tensor) -> Tensor:
        return self.onto.inverse(value)

    def reaches(self, value: Tensor, free: Tensor) -> Tensor:
        return self.onto.reaches(value, free) & contains(self.support, value.to(self.dtype)).all()

    def free_shape(self, shape: torch.Size) -> torch.Size:
        return self.onto.free_shape(shape)


class CorrelationMatrix(Transformed):
    edge_rates = (2, 2)

    def __init__(self) -> None:
        super().__init__(IDENTITY, [biject_to(corr_matrix)], 0)


def per_batch(terms: Tensor, batch_dims: int) -> Tensor:
    """Sum over all but the first ``batch_dims`` dimensions."""
    return terms.flatten(batch_dims).sum(-1) if terms.dim() > batch_dims else terms
