"""The densities q^(1-β) p^β that lead from where particles start to the posterior."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..transitions import Density, State
from ..transitions.sources import Source


class PriorStart(NamedTuple):
    density: Density

    def __call__(self, state: State) -> State:
        return self.density(state.position)


class SourceStart(NamedTuple):
    """It has no gradient."""

    source: Source
    reference: State

    def __call__(self, state: State) -> State:
        return state._replace(log_density=self.source.log_prob(state, self.reference))


class Path(NamedTuple):
    """The last of a state's ``values`` is log p - log q, so that weighing costs no evaluation."""

    posterior: Density
    start: PriorStart | SourceStart
    beta: Tensor

    def __call__(self, position: Tensor) -> State:
        end = self.posterior(position)
        start, beta = self.start(end), self.beta
        log_ratio = end.log_density - start.log_density
        log_ratio = torch.where(log_ratio.isfinite(), log_ratio, -math.inf)
        log_density = end.log_density - (1 - beta) * log_ratio
        return end._replace(
            log_density=torch.where(log_ratio > -math.inf, log_density, -math.inf),
            gradient=beta * end.gradient + (1 - beta) * start.gradient,
            values=torch.cat([end.values, log_ratio[None]]),
        )

    def heated(self, beta: Tensor) -> Path:
        return self._replace(beta=beta)


class PathTerms(NamedTuple):
    """The terms that the path's log density is a sum of, for sweeps over discrete sites."""

    posterior: Callable[[Tensor], Tensor]
    prior: Callable[[Tensor], Tensor]
    beta: Tensor

    def __call__(self, position: Tensor) -> Tensor:
        parts = self.beta * self.posterior(position), (1 - self.beta) * self.prior(position)
        return torch.cat(parts)

    def heated(self, beta: Tensor) -> PathTerms:
        return self._replace(beta=beta)
