"""Importance sampling, and with ``resample`` one-shot SIR (Rubin, Bayesian Statistics 3, 1988)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.infer.autoguide.initialization import init_to_uniform
from torch import Tensor

from .. import options
from ..kernels import Plan
from ..kernels.weighing import Weighing
from ..proposals import Fitted
from ..proposals.combine import independent_proposal
from ..target.dtypes import DrawDtypes
from ..target.program import Program
from .backend import check_particles, described, nothing_drawn, on_best_backend
from .coverage import Coverage, modes_around
from .mixtures import defended
from .result import Particles, particle_sites
from .weights import is_uneven

#: For an ESS above each share of the particles. The fewer count, the less k sees of the tail.
_MOST_PARETO_K = {0.25: 0.7, 0.05: 0.5, 0.0: 0.3}
_LEAST_ESS = 100
_POSITIONS_KEPT = 4096


def importance_sample(
    model: Callable[..., Any],
    *args: Any,
    num_particles: int = 10_000,
    proposal: Any = None,
    backend: str = "auto",
    init_strategy: Callable[..., Any] = init_to_uniform,
    **kwargs: Any,
) -> Particles:
    """Draw particles x ~ q and weigh each by p(x, data) / q(x), for ``model(*args, **kwargs)``.

    Degenerate weights give a ``SamplingWarning``. Beyond the result, memory does not grow with the
    number of particles. ``backend`` and ``init_strategy`` are as for the kernels.

    Args:
        proposal: As for ``SIR``. The default is ``Fitted``, widened to a mixture if it does not
            cover the posterior, or ``Prior`` if the model has discrete latents. The ``log_prob`` of
            your own must be normalised, or ``log_evidence`` is off.
    """
    count = options.count("num_particles", num_particles, least=2)
    given = None if proposal is None else independent_proposal(proposal, "importance_sample")
    program = Program(model, args, kwargs)

    def work(plan: Plan) -> tuple[Particles, list[str]]:
        weighing = Weighing(plan, given, Fitted())
        if given is None and weighing.fit:
            basins = modes_around(plan, weighing.runner, weighing.fit)
            weighing = defended(plan, weighing, [x.as_mode(weighing.runner) for x in basins])
        sites, log_weights, first = _draw(weighing, count)
        result = Particles(sites, log_weights, described(plan, "importance_sample"), program)
        if found := weight_warnings(result):
            return result, found
        if log_weights[: len(first)].max() == -math.inf:
            return result, []
        coverage = Coverage(plan, weighing, first, log_weights[: len(first)])
        too_heavy = result.log_evidence + math.log(max(count, 1000))
        found = coverage.unreached(log_weights)
        if given is not None:  # the default has a part on each mode that can be found
            found = found or coverage.missed_modes()
        return result, found or coverage.gaps(too_heavy)

    return on_best_backend(program, work, backend, init_strategy)


def _draw(weighing: Weighing, count: int) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """The sites, the log weights, and the positions of the first particles."""
    compiled = weighing.runner.compiled
    layout = compiled.target.constrained
    examples = compiled.target.as_given(layout.unpack(weighing.importance.reference.values))
    sites = {name: value.new_empty((count, *value.shape)) for name, value in examples.items()}
    dtypes = DrawDtypes(layout, compiled.target.discrete)
    log_weights = torch.empty(count, dtype=torch.float64, device=layout.device)
    done, first, verified = 0, [], False
    for states, weights in weighing.draw_in_chunks(count):
        rows = slice(done, done + len(weights))
        for name, values in particle_sites(compiled.target, dtypes, states.values, weights).items():
            sites[name] = sites[name].to(torch.promote_types(sites[name].dtype, values.dtype))
            sites[name][rows] = values
        log_weights[rows] = weights
        if done < _POSITIONS_KEPT:
            first.append(states.position)
        if not verified and weights.max() > -math.inf:
            check_particles(compiled, states.position, weights)
            verified = True
        done = rows.stop
    if not verified:
        raise nothing_drawn(count)
    return sites, log_weights, torch.cat(first)


def weight_warnings(result: Particles) -> list[str]:
    advice = "Use a proposal that is wider and closer to the posterior, or smc."
    if result.ess < min(_LEAST_ESS, len(result) / 2):
        return [
            f"The weights are degenerate: their effective sample size is {result.ess:.1f} of "
            f"{len(result)}. {advice}"
        ]
    most = next(k for share, k in _MOST_PARETO_K.items() if result.ess > share * len(result))
    if is_uneven(result.log_weights) and result.pareto_k > most:  # k imports ArviZ
        return [
            f"The weights are degenerate: Pareto k is {result.pareto_k:.2f}, above "
            f"{most}, so estimates and their errors are unreliable. {advice}"
        ]
    return []
