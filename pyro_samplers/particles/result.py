"""What ``importance_sample`` and ``smc`` return."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import options
from ..target import Sites, Target, as_tensor, listed
from ..target.dtypes import DrawDtypes
from ..target.program import Program
from .weights import ancestors, effective_size, log_mean, pareto_smoothed

_MOST_DRAWS_EXPORTED = 4000
_NEGLIGIBLE = 10.0  # in log weight, below the heaviest


def particle_sites(
    target: Target, dtypes: DrawDtypes, values: Tensor, log_weights: Tensor
) -> Sites:
    """Flat values by site, in dtypes that suit the particles that have some weight."""
    rows = values.numpy(force=True)
    dtypes.note(rows[(log_weights > log_weights.max() - _NEGLIGIBLE).numpy(force=True)])
    sites = {name: x.to(values.device) for name, x in dtypes.split(rows).items()}
    integers = {name for name, kind in target.discrete.items() if not kind.dtype.is_floating_point}
    return {n: x.to(target.discrete[n].dtype) if n in integers else x for n, x in sites.items()}


class Estimate(NamedTuple):
    """A posterior mean and its Monte Carlo standard error."""

    mean: Tensor
    standard_error: Tensor


@dataclass(frozen=True, repr=False, eq=False)
class Particles:
    """Weighted draws from a posterior.

    Attributes:
        particles: For each latent site, a tensor with one particle in each row.
        log_weights: Float64, and not normalised: the mean weight estimates the evidence.
        diagnostics: The "sampler", its "back end" and the reason; for ``smc`` also "inverse
            temperatures" and "moves".
        islands: For ``smc``, the island of each particle. Only islands are independent.
    """

    particles: Sites
    log_weights: Tensor
    diagnostics: dict[str, Any]
    program: Program
    islands: Tensor | None = None
    known_error: float | None = None  # of the log evidence, if the weights do not show it

    def __len__(self) -> int:
        return len(self.log_weights)

    def __repr__(self) -> str:
        return (
            f"Particles({len(self)} of {listed(self.particles)}, ess={self.ess:.0f}, "
            f"log_evidence={self.log_evidence:.4f} ± {self.log_evidence_se:.2g})"
        )

    @cached_property
    def weights(self) -> Tensor:
        """The weights, normalised to sum to one."""
        return self.log_weights.softmax(0)

    @cached_property
    def log_evidence(self) -> float:
        """The logarithm of an estimate of the marginal likelihood."""
        return log_mean(self.log_weights)

    @cached_property
    def log_evidence_se(self) -> float:
        """The standard error of ``log_evidence``, by the delta method."""
        if self.known_error is not None:
            return self.known_error
        return math.sqrt(self._variance(self.weights - 1 / len(self)))

    @cached_property
    def ess(self) -> float:
        """The effective sample size of the weights, (Σw)² / Σw²."""
        return effective_size(self.log_weights)

    @property
    def pareto_k(self) -> float:
        """The shape of the weights' tail. Above 0.7, neither estimates nor errors can be trusted.

        It is minus infinity if many particles share the greatest weight.
        """
        return self._pareto[1]

    def smoothed(self) -> Particles:
        """A copy with Pareto-smoothed weights, which trade a little bias for less variance."""
        smoothed = replace(self, log_weights=self._pareto[0])
        vars(smoothed)["_pareto"] = self._pareto  # smoothing does not make the tail any lighter
        return smoothed

    def expectation(self, of: str | Callable[[Sites], Any]) -> Estimate:
        """The posterior mean of a site, or of a function of ``particles``, and its standard error.

        The function sees all the particles at once, and returns one row for each.
        """
        if not callable(of) and of not in self.particles:
            raise ValueError(f"{of!r} is not a latent site. They are {listed(self.particles)}.")
        values = as_tensor(of(dict(self.particles)) if callable(of) else self.particles[of])
        if values.shape[:1] != (len(self),):
            raise ValueError(
                f"The function returned shape {tuple(values.shape)}. It must return one row for "
                f"each of the {len(self)} particles."
            )
        weights = self.weights.reshape(-1, *[1] * (values.dim() - 1))
        values = torch.where(weights > 0, values.detach().to(weights), 0.0)
        mean = (weights * values).sum(0)
        return Estimate(mean, self._variance(weights * (values - mean)).sqrt())

    def resample(self, num_samples: int, method: str = "systematic") -> Sites:
        """Equally weighted draws, shuffled, by "systematic", "stratified" or "multinomial"."""
        return self._resample(options.count("num_samples", num_samples), method, None)

    def exported_draws(self) -> Sites:
        """As many draws as the weights are worth, up to a limit, and the same at every call."""
        count = min(max(round(self.ess), 4), _MOST_DRAWS_EXPORTED)
        return self._resample(count, "systematic", torch.Generator().manual_seed(0))

    def _resample(self, count: int, method: str, generator: torch.Generator | None) -> Sites:
        rows = ancestors(self.log_weights, count, method, generator)
        rows = rows[torch.randperm(count, generator=generator)]
        return {name: values[rows] for name, values in self.particles.items()}

    @cached_property
    def _pareto(self) -> tuple[Tensor, float]:
        return pareto_smoothed(self.log_weights)

    def _variance(self, terms: Tensor) -> Tensor:
        """The variance of the sum of ``terms``, which have been centred."""
        if self.islands is not None:
            sums = terms.new_zeros((int(self.islands.max()) + 1, *terms.shape[1:]))
            terms = sums.index_add_(0, self.islands, terms)
        return terms.square().sum(0) * len(terms) / (len(terms) - 1)
