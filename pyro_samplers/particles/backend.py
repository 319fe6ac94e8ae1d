"""Puts a model on a back end for a sampler that is not a Markov chain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..chains.problem import Problem, Restart
from ..compiler import NotCompilable
from ..kernels import Kernel, Plan
from ..kernels.run import one_blas_thread
from ..target import ModelError
from ..target.program import Program
from ..transitions import Cycle

Result = TypeVar("Result")


class _Idle(Kernel):
    takes_discrete = picks_sites = moves_discrete = True

    def transition(self, plan: Plan) -> Cycle:
        return Cycle(())


def on_best_backend(program: Program, work: Callable[[Plan], Result], **options: Any) -> Result:
    """Starts ``work`` again if it needs a remedy, or something that does not compile."""
    if not callable(program.model):
        raise ValueError(f"model must be callable, not {program.model!r}.")
    args = [arg.detach() if torch.is_tensor(arg) else arg for arg in program.args]
    plan = Plan(_Idle(program.model, **options), args, program.kwargs, None)
    with one_blas_thread():
        while True:
            try:
                return work(plan)
            except (NotCompilable, Restart) as error:
                plan.recover(error)


def check_particles(problem: Problem, positions: Tensor, log_weights: Tensor) -> None:
    """Hold the back end to the model where the particles' weight lies, as for a chain's draws."""
    shares = (log_weights - log_weights.max()).exp().cumsum(0)
    levels = torch.linspace(0.01, 0.99, 24, dtype=shares.dtype, device=shares.device)
    rows = torch.searchsorted(shares, levels * shares[-1]).unique()
    problem.verify(positions[rows].numpy(force=True), len(positions))
    problem.check_rounding(positions[rows])


def described(plan: Plan, sampler: str) -> dict[str, Any]:
    reason = plan.kernel.backend_reason
    return {"sampler": sampler, "back end": plan.backend, "back end reason": reason}


def nothing_drawn(count: int) -> ModelError:
    return ModelError(
        f"All {count} particles have zero weight: none lies where both the posterior and the "
        "proposal have density. Use another proposal, or more particles."
    )
