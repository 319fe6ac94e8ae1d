"""Langevin dynamics with no test (Roberts and Tweedie, Bernoulli 2, 1996)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..geometry import Fit, Metric, as_torch
from .mala import langevin_proposal
from .state import ONE, Density, State, Stats, acceptance_of, scalar, select

#: Along a direction of curvature c the variance grows by 1 / (1 - h c / 2). This h c gives 4%.
STEP_TIMES_CURVATURE = 0.08
# The fall in log ratio at which a step has overshot, and the margin that warm-up keeps from it.
_OVERSHOOT, _MARGIN = 10, 5


class UnadjustedLangevin(NamedTuple):
    """Move to x' = x + h Σ ∇log p(x) + √(2h Σ) ξ, for standard normal ξ and h = ε²/2.

    Only a step to zero density is refused. The statistics say what a test would have made of it.
    """

    density: Density
    metric: Metric
    epsilon: Tensor
    learns: bool
    strictness: Tensor = ONE  # above 1 in warm-up, which meets less of the tails than the run will

    def step(self, state: State) -> tuple[UnadjustedLangevin, State, Stats]:
        h = self.epsilon**2 / 2
        end, log_forward, log_backward = langevin_proposal(self.density, self.metric, h, state)
        log_ratio = end.log_density + log_backward - (state.log_density + log_forward)
        possible = end.log_density > -math.inf
        overshot = possible & (
            self.strictness * log_ratio < -_OVERSHOOT - len(state.position) / 100
        )
        stats = Stats(ONE, acceptance_of(log_ratio), ONE, overshot.double())
        return self, select(possible, end, state), stats

    def fitted(self, fit: Fit) -> UnadjustedLangevin:
        if not self.learns:
            return self
        epsilon = math.sqrt(2 * STEP_TIMES_CURVATURE / max(fit.stiffest(), 1.0))
        metric = as_torch(fit.metric, self.metric[0].device)
        epsilon = min(epsilon, fit.step / 2)
        return self._replace(metric=metric, epsilon=scalar(epsilon), strictness=scalar(_MARGIN))

    def frozen(self) -> UnadjustedLangevin:
        return self._replace(strictness=ONE)

    def tuned(self, trace: Any) -> UnadjustedLangevin:
        totals = Stats(*[column.sum() for column in trace.stats])
        if self.learns and self.is_off_target(totals, tolerance=2):
            return self._replace(epsilon=0.7 * self.epsilon)
        return self

    def is_off_target(self, totals: Stats, tolerance: float) -> bool:
        """Whether a test would have refused more steps than a Gaussian's, at the step aimed at."""
        spread = math.sqrt(len(self.metric[0])) * (2 * STEP_TIMES_CURVATURE) ** 1.5 / 4
        gaussian = math.erf(spread / math.sqrt(8))
        refused = 1 - totals.acceptance / max(float(totals.tests), 1)
        return bool(totals.divergences > 0 or refused > tolerance * gaussian)
