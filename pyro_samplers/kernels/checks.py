"""Every check of a finished run: that of native code, and those that lead to warnings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ..chains.compiled_model import CompiledModel
from ..chains.state import ChainState
from ..chains.verification import spaced
from ..diagnostics.mixing import mixing_warnings, stuck_warnings
from ..diagnostics.rounding import rounding_warnings
from ..target import listed
from ..transitions import MALA, GeneralisedHMC, Stats, hooks
from ..transitions.state import parts_of
from ..transitions.stochastic import GradientEstimate
from ..transitions.tempering import Ladder
from .blocks import own_part
from .coverage import coverage_warnings
from .reducibility import reducibility_warnings
from .sampler import Sampler
from .unvisited_modes import unvisited_mode_warnings

_MOST_PROBED = 4  # chains, since each looks for gaps in its proposal alone
_LONGEST_TIME = 8  # in draws, which leaves a default chain just over 100 effective ones


class WrongSum(RuntimeError):
    """Unmarked sites were summed out, and the model does not broadcast over them everywhere."""


def verify(compiled: CompiledModel, chains: Sequence[ChainState]) -> None:
    """Hold native code to torch over what some chains have drawn, or raise ``CompilerFault``."""
    drawn = [x for x in (chain.history for chain in chains) if x.kept(x.length)]
    enumeration, layout = compiled.target.enumeration, compiled.target.unconstrained
    if enumeration and enumeration.unmarked and drawn:
        last = torch.tensor(drawn[0].positions(drawn[0].length)[-1], device=layout.device)
        if not enumeration.agrees_at(layout.unpack(last)):
            raise WrongSum(
                "The draws are wrong: the model does not broadcast over "
                f'{listed(enumeration.sites)}. Give those sites infer={{"enumerate": None}}, or '
                "use pyro_samplers.MCMC."
            )
    if compiled.native and drawn:
        draws = np.concatenate([spaced(x.positions(x.length)) for x in drawn])
        evaluations = sum(float(x.statistics(x.length)[1].evaluations.sum()) for x in drawn)
        for estimate in parts_of(chains[0].transition, GradientEstimate):
            evaluations *= estimate.share_of_data  # as the check evaluates the whole data
        compiled.verify(draws, evaluations)


def warnings_of(sampler: Sampler, chains: Sequence[ChainState], count: int) -> list[str]:
    """What to warn of, given the first ``count`` draws of each chain."""
    kernel, plan, transition = sampler
    target, histories = plan.target, [chain.history for chain in chains]
    statistics = [history.statistics(count)[1] for history in histories]
    # Advice names no kernel that is in use already, or that the model rules out.
    uses_gradient = kernel.needs_gradient or any(parts_of(transition, GeneralisedHMC | MALA))
    may_use_langevin = bool(plan.with_gradient) and not uses_gradient
    finds_modes = isinstance(transition, Ladder) or any(parts_of(transition, hooks.Trainable))
    for_modes = "more warmup_steps" if finds_modes else "Tempered"

    gaps = (coverage_warnings(plan, chain, count) for chain in chains[:_MOST_PROBED])
    found = next(filter(None, gaps), []) + (
        mixing_warnings(histories, count, target.discrete, for_modes)
        or reducibility_warnings(plan, chains, count)
        or unvisited_mode_warnings(plan, chains, count, for_modes)
        or stuck_warnings(statistics, may_use_langevin)
    )
    found += rounding_warnings(target, histories, count)
    times = [chain.warmup.autocorrelation_time / chain.thinning for chain in chains]
    if kernel.thinning is None and max(times) > _LONGEST_TIME:
        found.append(
            "Thinning reached its cap, so the draws are correlated. Give a larger thinning, or "
            + ("use Langevin." if may_use_langevin else "reparameterise.")
        )
    own_parts = [own_part(chain.transition, kernel, bool(target.discrete)) for chain in chains]
    return found + kernel.concerns(own_parts, Stats(*np.sum(statistics, axis=(0, 2))))
