"""When a run has drawn enough."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .. import options
from ..diagnostics.convergence import smallest_ess

_DEFAULT_LIMIT = 20  # times the draws asked for
_LEAST_GROWTH, _MOST_GROWTH = 1.2, 4.0  # few looks, as each may stop on a lucky estimate
_LEAST_DRAWS = 50  # for an ESS that is worth going by


class Goal(NamedTuple):
    draws: int
    ess: float | None = None
    most_draws: int = 0

    @staticmethod
    def checked(draws: int, target_ess: Any, max_samples: Any) -> Goal:
        if target_ess is None:
            if max_samples is not None:
                raise ValueError("max_samples limits a run with target_ess. Give that too.")
            return Goal(draws)
        most = _DEFAULT_LIMIT * draws if max_samples is None else max_samples
        most = options.count("max_samples", most, least=draws)
        first = min(max(draws, _LEAST_DRAWS), most)
        return Goal(first, options.positive("target_ess", target_ess), most)

    def after(self, samples: Mapping[str, Tensor], count: int) -> tuple[int, list[str]]:
        """The next length of the chains, which is ``count`` to stop, and what to warn of."""
        ess = smallest_ess(samples)
        if self.ess is None or ess >= self.ess:
            return count, []
        if count < self.most_draws:
            growth = min(max(1.1 * self.ess / ess, _LEAST_GROWTH), _MOST_GROWTH)
            return min(math.ceil(growth * count), self.most_draws), []
        return count, [
            f"The run stopped at max_samples={count} with an ESS of {ess:.0f}, short of "
            f"target_ess={self.ess:g}. Raise max_samples, or call extend."
        ]
