"""What a kernel defines, apart from how Pyro's drivers call it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..chains.state import ChainState
from ..target import SumsOut
from ..transitions import MALA, GeneralisedHMC, NoUTurn, Stats, Transition, hooks
from ..transitions.state import parts_of
from ..warmup.flows import flow_training
from ..warmup.schedule import Schedule, WarmupConfig, default_schedule, tail_moves, tuning
from .plan import Plan
from .plates import with_plate_sweep


class Algorithm(ABC):
    """A kernel's transition, its warm-up and its own diagnostics."""

    needs_gradient = False
    #: Whether to take discrete latents. They are swept between the kernel's own transitions.
    takes_discrete = False
    #: Which sites are summed out, and drawn afterwards.
    sums_out = SumsOut.NONE
    #: Whether the transition moves just ``plan.sites``, rather than all of ``plan.example``.
    picks_sites = False
    #: Whether those may be discrete.
    moves_discrete = False
    #: Whether walks tailored to the model follow each of its transitions.
    interweaves = False
    #: Whether warm-up may add the moves that the posterior calls for, as for heavy tails.
    adds_moves = False
    #: Whether one of those is a sweep of the plates.
    sweeps_plates = False
    #: Whether ``Gibbs`` may use it for some of the sites.
    fits_in_block = True

    model: Any
    potential_fn: Any
    init_strategy: Callable[..., Any]
    given_transforms: Mapping[str, Any] | None
    thinning: int | None  # None for "auto"
    requested_backend: str
    backend: str
    backend_reason: str

    @abstractmethod
    def transition(self, plan: Plan) -> Transition:
        """Build the transition, before any tuning, around ``plan.density``."""

    def warmup_schedule(self, plan: Plan, chain: ChainState, config: WarmupConfig) -> Schedule:
        """The stages of one chain's warm-up. Only this call may draw from torch's generator."""
        with_gradient = parts_of(chain.transition, GeneralisedHMC | MALA | NoUTurn)
        uses_gradient = any(with_gradient) or plan.density is plan.with_gradient
        if not any(parts_of(chain.transition, hooks.Trainable)):
            stages = default_schedule(config, chain, uses_gradient, self.adds_moves)
        else:
            starts = plan.target.draw_dispersed(min(8 + config.steps // 16, 512))
            stages = *flow_training(config, chain, starts), *tail_moves(config) * self.adds_moves
            stages += tuning(config, uses_gradient)
        is_swept = self.adds_moves and self.sweeps_plates
        return with_plate_sweep(stages, config) if is_swept else stages

    def diagnostics_of(self, transition: Any) -> dict[str, Any]:
        """Diagnostics of the kernel's own, as plain numbers and lists."""
        return {}

    def check(self, transition: Any) -> None:
        """Raise if the draws just made must not be returned."""
        return None

    def step_size_of(self, transition: Any) -> float | None:
        """The step size to report, if the kernel has one."""
        return None

    def concerns(self, transitions: Sequence[Any], totals: Stats) -> list[str]:
        """Warnings of the kernel's own, from each chain's transition and the summed statistics."""
        return []
