"""Independent draws by rejection."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .. import options
from ..chains.rows import joined, map_rows
from ..chains.state import ChainState
from ..compiler import map_leaves
from ..proposals import Fitted
from ..proposals.combine import independent_proposal
from ..transitions import scalar
from ..transitions.independent import Weighted
from ..transitions.rejection import AcceptReject, Ascent, ascend
from ..warmup.schedule import Schedule, WarmupConfig
from .base import Kernel
from .plan import Plan
from .weighing import Weighing

_DEFAULT_DF = 4.0  # tails heavy enough to bound a skewed posterior's
_LOG_MARGIN = 0.1  # added to the greatest log weight found
_NEGLIGIBLE = 40.0  # the search stays where the log density is within this of the bulk's
#: Native and through torch.
_TRIES, _PILOT_DRAWS, _SEARCHES = (1_000_000, 20_000), (4096, 100), (16, 2)


class RejectionError(RuntimeError):
    """The error of ``Rejection`` when its bound is violated, or one draw spends its budget."""


class Rejection(Kernel):
    """Keep x ~ q when u ≤ f(x) / (M q(x)). The draws are exact and independent, with no warm-up.

    Here f is the model's joint density, and q is normalised. The acceptance rate is the evidence
    over M, and falls quickly with the dimension. The transition is ``AcceptReject``, in
    ``transitions/rejection.py``. ``Kernel`` describes the other arguments.

    Args:
        proposal: As for ``SIR``. The default is ``Fitted(df=4)``, or ``Prior`` if the model has
            discrete latents.
        log_bound: log M. By default it is searched for. The diagnostics hold it as "log bound".
        max_tries: The budget for one draw. By default a million, or 20,000 through torch.

    Raises:
        RejectionError: During the run, if f / q proves greater than M or the budget is spent.
    """

    takes_discrete = picks_sites = moves_discrete = True
    fits_in_block = False

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[..., Any] | None = None,
        *,
        proposal: Any = None,
        log_bound: float | None = None,
        max_tries: int | None = None,
        **common: Any,
    ) -> None:
        super().__init__(model, potential_fn, **common)
        self.thinning = self.thinning or 1
        self.proposal = None if proposal is None else independent_proposal(proposal, "Rejection")
        self.max_tries = None if max_tries is None else options.count("max_tries", max_tries)
        self.log_bound = None if log_bound is None else options.finite("log_bound", log_bound)
        if log_bound is not None and proposal is None:
            raise ValueError("log_bound belongs to a proposal. Give that too, or leave it out.")

    def transition(self, plan: Plan) -> AcceptReject:
        weighing = Weighing(plan, self.proposal, Fitted(_DEFAULT_DF))
        state, log_weight = _heaviest(weighing)
        plan.compiled.verify(state.position.numpy(force=True)[None])
        if log_weight == math.inf:
            raise RejectionError(
                "The proposal has zero density where the posterior has mass, so no bound exists. "
                "Widen its support."
            )
        log_bound = float(log_weight) + _LOG_MARGIN if self.log_bound is None else self.log_bound
        size = 1 + abs(float(state.log_density)) + abs(log_bound)
        budget = self.max_tries or _TRIES[not plan.compiled.native]
        settings = log_bound, 1e-6 + 16 * plan.compiled.precision * size, budget
        transition = AcceptReject(weighing.importance, *map(scalar, settings))
        self.check(transition._replace(excess=log_weight - log_bound))
        return transition

    def warmup_schedule(self, plan: Plan, chain: ChainState, config: WarmupConfig) -> Schedule:
        return ()

    def check(self, transition: AcceptReject) -> None:
        log_bound, tries = float(transition.log_bound), float(transition.tries)
        if transition.excess > transition.slack:
            raise RejectionError(
                f"The bound is violated: log f - log q reaches "
                f"{log_bound + float(transition.excess):.6g}, above log_bound={log_bound:.6g}. "
                "Give a larger log_bound, or a proposal with heavier tails."
            )
        if transition.starved:
            raise RejectionError(
                f"One draw spent the budget of max_tries={float(transition.budget):.0f}. The "
                f"acceptance rate seen is {float(transition.chances) / tries:.3g}, with "
                f"{float(transition.accepted):.0f} of {tries:.0f} tries accepted at "
                f"log_bound={log_bound:.6g}. Use a proposal that is closer to the posterior and "
                "has heavier tails, or a Markov kernel such as SIR."
            )

    def diagnostics_of(self, transition: AcceptReject) -> dict[str, Any]:
        return {"log bound": float(transition.log_bound)}


def _heaviest(weighing: Weighing) -> Weighted:
    """Climb the weight from the heaviest of the proposal's draws and of points spread widely."""
    runner, importance = weighing.runner, weighing.importance
    target, slow = runner.compiled.target, not runner.compiled.native
    drawn = weighing.draw(_PILOT_DRAWS[slow])
    others = [importance.reference.position[None], target.draw_dispersed(_PILOT_DRAWS[slow] // 8)]
    seen = joined([drawn, weighing.at(torch.cat(others))])
    size = target.unconstrained.size
    floor = seen.state.log_density.max() - _NEGLIGIBLE - size
    usable = seen.state.log_density > floor
    ranks = seen.log_weight[usable].argsort(descending=True)
    # Ever rarer down the ranking, since the heaviest tend to share one maximum.
    picks = torch.logspace(0, math.log10(len(ranks)), _SEARCHES[slow]).long().clamp(max=len(ranks))
    starts = seen.state.position[usable][ranks[picks.unique() - 1]]
    spread = drawn.state.position[drawn.state.log_density > floor]
    scale = (spread - spread.nanmean(0)).abs().nanmean(0).nan_to_num(1.0)
    scale = torch.where(scale > 0, scale, 1.0)
    steps = scalar((30 if slow else 300) * (1 + size))
    ascent = Ascent(importance, scale, target.is_discrete, floor, steps)
    _, tops = map_rows(runner, ascend, ascent, starts)
    return map_leaves(lambda leaf: leaf[tops.log_weight.argmax()], tops)
