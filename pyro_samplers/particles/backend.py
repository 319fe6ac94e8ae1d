"""Puts a model on a back end for a sampler that is not a Markov chain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import options
from ..chains.backend import BACKENDS, Backend, falling_back
from ..chains.compiled_model import CompiledModel
from ..chains.runner import one_blas_thread
from ..diagnostics.warning import warn
from ..kernels.plan import Plan, Posterior
from ..target import ModelError
from ..target.program import Program
from .result import Particles


def on_best_backend(
    program: Program,
    work: Callable[[Plan], tuple[Particles, list[str]]],
    backend: str,
    init_strategy: Any,
) -> Particles:
    """Call ``work`` on a plan of the model, and again if it needs another back end.

    It gives the particles, and what to warn of.
    """
    options.function("model", program.model)
    options.function("init_strategy", init_strategy)
    options.one_of("backend", backend, BACKENDS)
    args = [arg.detach() if torch.is_tensor(arg) else arg for arg in program.args]
    posterior = Posterior.of(program.model, args, program.kwargs, init_strategy)
    first = Backend.first(backend, posterior.target)
    with one_blas_thread():
        result, warnings = falling_back(lambda backend: work(Plan.of(posterior, backend)), first)
    warn(warnings)
    return result


def check_particles(compiled: CompiledModel, positions: Tensor, log_weights: Tensor) -> None:
    """Hold the back end to the model where the particles' weight lies, as for a chain's draws."""
    shares = (log_weights - log_weights.max()).exp().cumsum(0)
    levels = torch.linspace(0.01, 0.99, 24, dtype=shares.dtype, device=shares.device)
    rows = torch.searchsorted(shares, levels * shares[-1]).unique()
    compiled.verify(positions[rows].numpy(force=True), len(positions))
    compiled.check_rounding(positions[rows])


def described(plan: Plan, sampler: str) -> dict[str, Any]:
    reason = plan.compiled.backend.explanation
    return {"sampler": sampler, "back end": plan.backend, "back end reason": reason}


def nothing_drawn(count: int) -> ModelError:
    return ModelError(
        f"All {count} particles have zero weight: none lies where both the posterior and the "
        "proposal have density. Use another proposal, or more particles."
    )
