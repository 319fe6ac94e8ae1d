"""Stochastic gradient Langevin dynamics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import options
from ..chains.compiled_model import CompiledModel
from ..chains.state import ChainState
from ..geometry import Diagonal, identity_like
from ..target import ModelError
from ..target.minibatch import Plate, WholeData
from ..target.program import Program
from ..target.site import Site
from ..transitions import Density, State, Stats, scalar
from ..transitions.stochastic import GradientEstimate, StochasticLangevin
from ..transitions.unadjusted import STEP_TIMES_CURVATURE
from ..warmup.minibatch import minibatch_schedule
from ..warmup.schedule import Schedule, WarmupConfig
from .base import Kernel
from .plan import Plan

_TOLERATED_EXCESS = 0.21  # of a variance, which is 10% of a standard deviation
_LEAST_ROWS_EXPLORED, _ROWS_EXPLORED_PER_DIMENSION = 2048, 50


class SGLD(Kernel):
    """Stochastic gradient Langevin dynamics (Welling and Teh, ICML 2011).

    Each transition moves to x' = x + h Σ g + √(2h Σ) ξ, where g estimates ∇log p(x) from a
    minibatch. It is ``StochasticLangevin``, in ``transitions/stochastic.py``. Each ``pyro.plate``
    with a ``subsample_size`` takes that many rows for each step. It is biased; ``Langevin`` is not.
    ``Kernel`` describes the other arguments.

    Args:
        step_size: h, used to the letter. Without it, warm-up measures the gradient's noise and
            picks a step that keeps standard deviations within a few percent.
        schedule: A factor on h, as a torch function of the number of steps since warm-up.
        adapt_mass_matrix: Whether warm-up fits Σ, which is otherwise the identity. By default it
            does unless ``step_size`` is given.
        control_variates: Whether to cancel most of the noise, with the same minibatch's gradient
            at the posterior's centre.
    """

    needs_gradient = True
    fits_in_block = False

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[..., Any] | None = None,
        *,
        step_size: float | None = None,
        schedule: Callable[[Tensor], Any] | None = None,
        adapt_mass_matrix: bool | None = None,
        control_variates: bool = True,
        **common: Any,
    ) -> None:
        super().__init__(model, potential_fn, **common)
        self.model = None if model is None else WholeData(model)
        self.step_size = None if step_size is None else options.positive("step_size", step_size)
        if schedule is not None:
            if not callable(schedule):
                raise ValueError(f"schedule must be a function of the step, not {schedule!r}.")
            options.positive("schedule(0)", schedule(scalar(0)))
        self.schedule, self.control_variates = schedule, bool(control_variates)
        self.adapt_mass_matrix = (
            step_size is None if adapt_mass_matrix is None else bool(adapt_mass_matrix)
        )

    def transition(self, plan: Plan) -> StochasticLangevin:
        plates, on_rows, anchor = self._plates(plan), plan.density, None
        if plates:
            rows = [_spaced(plate, plate.batch_size, plan.example) for plate in plates]
            first, second = plan.compiled.examples
            examples = (first, *rows), (second, *[row.flip(0) for row in rows])
            on_rows = plan.compiled.prepare(self._on_rows(plan, plates), *examples)
            anchor = plan.density(plan.example) if self.control_variates else None
        ones = torch.ones_like(plan.example)
        return StochasticLangevin(
            GradientEstimate(on_rows, plates, anchor),
            identity_like(ones) if self.adapt_mass_matrix else Diagonal(ones),
            scalar(self.step_size or STEP_TIMES_CURVATURE),
            self._prepared_schedule(plan.compiled),
            energy_error=torch.zeros_like(plan.example),
        )

    def warmup_schedule(self, plan: Plan, chain: ChainState, config: WarmupConfig) -> Schedule:
        sampled = self._on_a_sample(plan, chain.transition.estimate.plates)
        if sampled is not None and not sampled(chain.state.position).log_density.isfinite():
            sampled = None
        return minibatch_schedule(
            config, chain, sampled, self.adapt_mass_matrix, not self.step_size
        )

    def step_size_of(self, transition: StochasticLangevin) -> float:
        return transition.step_size.item()

    def concerns(self, transitions: Sequence[StochasticLangevin], totals: Stats) -> list[str]:
        if totals.divergences > 0.01 * totals.tests:
            return [
                f"{totals.divergences / totals.tests:.0%} of SGLD's steps met zero density or a "
                "schedule that is not positive, and were refused. Shorten step_size, or use "
                "Langevin, which is exact."
            ]
        if not all(transition.excess_variance <= _TOLERATED_EXCESS for transition in transitions):
            return [
                "SGLD's step is too long for the curvature and the gradient's noise, so standard "
                "deviations may be off by more than 10%. Shorten step_size, raise subsample_size, "
                "or use Langevin, which is exact."
            ]
        return []

    def _plates(self, plan: Plan) -> tuple[Plate, ...]:
        """Find the plates that subsample, and refuse any that holds a latent."""
        if self.model is None:
            return ()
        values = plan.target.constrained.unpack(plan.density(plan.example).values)
        model = WholeData(self.model.model)

        def on_site(site: Site) -> None:
            if not site.is_latent:
                return
            site.value = values[site.name]
            for frame in site.msg["cond_indep_stack"]:
                if frame.name in model.plates:
                    raise ModelError(
                        f"Latent site {site.name!r} is inside the subsampled plate {frame.name!r}, "
                        "and SGLD needs every latent at every step. Sample it in a plate of its "
                        "own and index it by the minibatch, or use Langevin on all the data."
                    )

        Program(model, plan.posterior.args, plan.posterior.kwargs).run(on_site)
        return tuple(model.plates.values())

    def _on_rows(self, plan: Plan, plates: Sequence[Plate]) -> Callable[..., State]:
        model, density = self.model, plan.compiled.in_torch(with_gradient=True)

        def on_rows(position: Tensor, *rows: Tensor) -> State:
            with model.taking(plates, rows):
                return density(position)

        return on_rows

    def _on_a_sample(self, plan: Plan, plates: Sequence[Plate]) -> Density | None:
        count = max(_LEAST_ROWS_EXPLORED, _ROWS_EXPLORED_PER_DIMENSION * len(plan.example))
        if all(plate.size <= 2 * count for plate in plates):
            return None
        rows = [_spaced(plate, min(count, plate.size), plan.example) for plate in plates]
        on_rows = self._on_rows(plan, plates)
        examples = [(position,) for position in plan.compiled.examples]
        return plan.compiled.prepare(lambda position: on_rows(position, *rows), *examples)

    def _prepared_schedule(self, compiled: CompiledModel) -> Callable[[Tensor], Tensor] | None:
        if (schedule := self.schedule) is None:
            return None

        def factor(count: Tensor) -> Tensor:
            return torch.as_tensor(schedule(count), dtype=torch.float64)

        return compiled.prepare(factor, (scalar(0),), (scalar(1),))


def _spaced(plate: Plate, count: int, like: Tensor) -> Tensor:
    """One row from each of ``count`` equal stretches, the same each time so that code is reused."""
    edges = np.arange(count + 1) * plate.size // count
    rows = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    return torch.from_numpy(rows).to(like.device)
