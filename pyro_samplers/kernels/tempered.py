"""Parallel tempering around an exact kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import options
from ..chains.state import ChainState
from ..geometry import unit_metric
from ..transitions import Stats, hooks
from ..transitions.modes import Mode, ModeJump
from ..transitions.state import parts_of
from ..transitions.sweep import Sweep
from ..transitions.tempering import Ladder
from ..warmup.ladder import raised
from ..warmup.schedule import Schedule, WarmupConfig
from ..warmup.tempered import tempered_schedule
from .base import Kernel
from .blocks import own_part, transition_for
from .plain_langevin import PlainLangevin
from .plan import Plan
from .rejection import Rejection
from .sgld import SGLD

_LEAST_SWAP_RATE = 0.01
_LEAST_PASSES_JUDGED = 100


class Tempered(Kernel):
    """Parallel tempering, for a posterior with several modes, with jumps between those it finds.

    Replicas sample p^β q^(1-β) for a wide Gaussian q, and swap states with their neighbours (Syed
    et al., arXiv:1905.02939). ``kernel`` moves the one at β = 1, whose states are the draws. The
    diagnostics hold "inverse temperatures", "swap rates" and "modes". The transition is ``Ladder``,
    in ``transitions/tempering.py``.

    Args:
        kernel: One of our exact kernels. Its model and options are used, ``thinning`` included.
        num_temperatures: The length of the ladder. With "auto", warm-up picks up to 64.
    """

    picks_sites = moves_discrete = True

    def __init__(self, kernel: Kernel, *, num_temperatures: int | str = "auto") -> None:
        if isinstance(kernel, Rejection):
            raise ValueError("Rejection's draws are independent, so it has no use for Tempered.")
        if not isinstance(kernel, Kernel) or isinstance(kernel, PlainLangevin | SGLD | Tempered):
            name = kernel if isinstance(kernel, type) else type(kernel).__name__
            raise ValueError(
                f"Tempered takes one of our exact kernels, such as Langevin(model), not {name}."
            )
        super().__init__(
            kernel.model,
            kernel.potential_fn,
            thinning=kernel.thinning or "auto",
            backend=kernel.requested_backend,
            init_strategy=kernel.init_strategy,
            transforms=kernel.given_transforms,
        )
        self.kernel, self.takes_discrete = kernel, kernel.takes_discrete
        self.sums_out = kernel.sums_out
        self.given_params = kernel.given_params
        self.num_temperatures = options.count_or_auto("num_temperatures", num_temperatures, least=2)

    def transition(self, plan: Plan) -> Ladder:
        target, discrete, plain = plan.target, list(plan.target.discrete), plan.compiled.density
        if len(plan.sites) < len(target.unconstrained.shapes):
            raise ValueError("Tempered cannot be a block. Put it around the whole kernel.")
        parts = Ladder._make([None] * len(Ladder._fields))._replace(
            kernel=transition_for(self.kernel, plan, plan.sites),
            density=plain if discrete else plan.with_gradient or plain,
            sweeps=tuple(parts_of(plan.sweeps(), Sweep)),
        )
        if any(parts_of(parts.kernel, hooks.Trainable)):
            raise ValueError("Flow looks for modes by itself. Use it without Tempered.")
        example = plan.example.numpy(force=True)
        centre = example[~target.is_discrete.numpy(force=True)]
        draws = np.stack([example - 1, example + 1])
        guess = Mode(centre, unit_metric(np.ones_like(centre)), 0.0, draws)
        spread = np.ones_like(example)
        return raised(parts, target, plan.example, [guess], spread, self.num_temperatures)

    def warmup_schedule(self, plan: Plan, chain: ChainState, config: WarmupConfig) -> Schedule:
        if config.sweeps:  # those in non-centred coordinates would blur the modes into one fit
            config = config._replace(sweeps=plan.sweeps())
        return tempered_schedule(config, chain, self.num_temperatures)

    def diagnostics_of(self, transition: Any) -> dict[str, Any]:
        report = {
            "inverse temperatures": transition.betas.tolist(),
            "swap rates": transition.swap_rates.tolist(),
        }
        jump = next(parts_of(transition.jump, ModeJump), None)
        return report | ({"modes": len(jump.centres)} if jump else {})

    def step_size_of(self, transition: Ladder) -> float | None:
        own = self._kernels_own(transition)
        return own and self.kernel.step_size_of(own)

    def concerns(self, transitions: Sequence[Ladder], totals: Stats) -> list[str]:
        kernels = [self._kernels_own(ladder) for ladder in transitions]
        found = self.kernel.concerns(kernels, totals)
        judged = [ladder for ladder in transitions if ladder.passes >= _LEAST_PASSES_JUDGED]
        if any(ladder.swap_rates.min() < _LEAST_SWAP_RATE for ladder in judged):
            found.append(
                "Two temperatures almost never swap, so only the modes that warm-up found can be "
                "reached. Raise num_temperatures or warmup_steps."
            )
        return found

    def _kernels_own(self, ladder: Ladder) -> Any:
        return own_part(ladder.kernel, self.kernel, bool(ladder.sweeps))
