"""Tells a discrete site that never moved because it is certain from one that is trapped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..chains.chain import Chain
from ..target import listed
from ..transitions.state import parts_of
from ..transitions.sweep import Sweep

if TYPE_CHECKING:
    from .run import ChainRun

_LEAST_DRAWS = 40
_STARTS_TRIED, _RIVALS, _SWEEPS = 48, 8, 24
_NEGLIGIBLE_GAP = 3.0  # in log density


def trap_concerns(runs: Sequence[ChainRun], count: int) -> list[str]:
    """Sweep from other discrete values, and see whether they stay elsewhere at a like density."""
    plan, history, home = runs[0].plan, runs[0].history, runs[0].chain.state.position
    target, problem = plan.target, plan.problem
    if not target.discrete or len(history.kept(count)) < _LEAST_DRAWS:
        return []
    draws = np.concatenate([run.history.positions(count) for run in runs])
    resting = (draws == draws[0]).all(0) & np.isin(history.sites, list(target.discrete))
    if not resting.any():
        return []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        sweeps = plan.sweeps()
        if len(sweeps.parts) == 1 and next(parts_of(sweeps, Sweep)).is_one_draw:
            return []
        starts = (
            problem.density(torch.where(target.is_discrete, target.draw_start(), home))
            for _ in range(_STARTS_TRIED)
        )
        here = Chain(problem, sweeps, problem.density(home), 0).run(_SWEEPS).states
        valid = (s for s in starts if s.log_density.isfinite() and not s.position.equal(home))
        for seed, start in zip(range(_RIVALS), valid, strict=False):
            there = Chain(problem, sweeps, start, seed).run(2 * _SWEEPS).states.position[_SWEEPS:]
            differs = (there.min(0) > here.position.max(0)) | (there.max(0) < here.position.min(0))
            # The other elements keep their values, as their noise would drown the comparison.
            swapped = home.new_tensor(np.where(differs, there[-1], here.position[-1]))
            gap = here.log_density[-1] - float(problem.density(swapped).log_density)
            if (apart := resting & differs).any() and gap < _NEGLIGIBLE_GAP:
                return [
                    f"The draws of {listed(dict.fromkeys(history.sites[apart].tolist()))} are "
                    "trapped: other values are as likely, but cannot be reached by changing one "
                    "element at a time. Compute a site that others determine instead of sampling "
                    "it, or give Gibbs a block that moves the tied sites together."
                ]
    return []
