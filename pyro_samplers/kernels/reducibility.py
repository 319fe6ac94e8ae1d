"""Tells a discrete site that never moved because it is certain from one that is trapped."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ..chains.runner import Runner
from ..chains.state import ChainState
from ..target import listed
from ..transitions import Block, Conditional
from ..transitions.state import parts_of
from ..transitions.sweep import Sweep
from ..warmup.windows import estimate_of
from .plan import Plan
from .unvisited_modes import LEAST_MASS, fitted_explorers

_LEAST_DRAWS = 40
_STARTS_TRIED, _RESTARTS, _SWEEPS = 48, 8, 24
_NEGLIGIBLE_GAP = 3.0  # in log density
_MOST_WEIGHED, _MOST_SCATTERED = 3, 32
_MOST_LOG_WIDENING = 30.0  # from a spike to a slab, in one coordinate


def reducibility_warnings(plan: Plan, chains: Sequence[ChainState], count: int) -> list[str]:
    history, target = chains[0].history, plan.target
    if not target.discrete or len(history.kept(count)) < _LEAST_DRAWS:
        return []
    draws = np.concatenate([chain.history.positions(count) for chain in chains])
    resting = (draws == draws[0]).all(0) & target.is_discrete.numpy(force=True)
    if not resting.any():
        return []
    return _tied_to_discrete(plan, chains[0], resting) or _tied_to_continuous(
        plan, chains[0], resting, draws
    )


def _tied_to_discrete(plan: Plan, chain: ChainState, resting: np.ndarray) -> list[str]:
    """Sweep from other discrete values, and see whether they stay elsewhere at a like density."""
    history, current = chain.history, chain.state.position
    target, compiled = plan.target, plan.compiled
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        sweeps = plan.sweeps()
        if len(sweeps.parts) == 1 and next(parts_of(sweeps, Sweep)).is_one_draw:
            return []
        starts = (
            compiled.density(torch.where(target.is_discrete, target.draw_start(), current))
            for _ in range(_STARTS_TRIED)
        )
        own = ChainState(sweeps, compiled.density(current))
        here = Runner(compiled).run(own, _SWEEPS)[1].states
        valid = (s for s in starts if s.log_density.isfinite() and not s.position.equal(current))
        for seed, start in zip(range(_RESTARTS), valid, strict=False):
            _, trace = Runner(compiled, seed).run(ChainState(sweeps, start), 2 * _SWEEPS)
            there = trace.states.position[_SWEEPS:]
            differs = (there.min(0) > here.position.max(0)) | (there.max(0) < here.position.min(0))
            # The other elements keep their values, as their noise would drown the comparison.
            swapped = current.new_tensor(np.where(differs, there[-1], here.position[-1]))
            gap = here.log_density[-1] - float(compiled.density(swapped).log_density)
            if (apart := resting & differs).any() and gap < _NEGLIGIBLE_GAP:
                return [
                    f"The draws of {listed(dict.fromkeys(history.sites[apart].tolist()))} are "
                    "trapped: other values are as likely, but cannot be reached by changing one "
                    "element at a time. Compute a site that others determine instead of sampling "
                    "it, or give Gibbs a block that moves the tied sites together."
                ]
    return []


@np.errstate(all="ignore")
def _tied_to_continuous(
    plan: Plan, chain: ChainState, resting: np.ndarray, draws: np.ndarray
) -> list[str]:
    """Change one element, and weigh the continuous values that go with it against the chain's."""
    current, steps = chain.state.position, chain.warmup.steps
    density, is_continuous = plan.with_gradient or plan.compiled.density, ~plan.target.is_discrete
    here = density(current)
    others = _one_change_away(plan, chain, resting)
    for name, position in islice(others, _MOST_WEIGHED if is_continuous.any() else 0):
        there = density(position)
        is_possible = there.log_density > -math.inf
        # The other coordinates stand still, as their noise would drown the comparison.
        knows_ties = plan.with_gradient and is_possible
        is_tied = is_continuous & (there.gradient != here.gradient if knows_ties else True)
        if not is_tied.any():
            continue
        block = Block.where(is_tied.numpy(force=True))
        if not is_possible:
            nearby = map(density, _scattered(position, block))
            there = next((state for state in nearby if state.log_density > -math.inf), there)
            if there.log_density == -math.inf:
                continue
        if knows_ties:  # most certain sites are plainly so, which saves weighing
            slopes = block.take(there.gradient).numpy(force=True) * draws[:, block.columns].std(0)
            # A Newton step would regain half of the squared slope.
            regained = 2 * slopes @ slopes + _MOST_LOG_WIDENING * len(slopes)
            if here.log_density - there.log_density > regained:
                continue
        explorers = [
            fitted_explorers(plan, steps, Conditional(density, block, x), block.take(x))
            for x in (there.position, current)
        ]
        # One standard deviation of the log density is about three standard errors of a mass.
        if all(
            other.log_mass() > own.log_mass() + math.log(LEAST_MASS) + own.log_densities.std()
            for other, own in zip(*[map(estimate_of, x) for x in explorers], strict=True)
        ):
            tied = dict.fromkeys(chain.history.sites[block.columns])
            return [
                f"The draws of {name!r} are trapped: another value is as likely, but only together "
                f"with other values of {listed(tied)}. Sum the site out, or reparameterise "
                "so that the same values suit both."
            ]
    return []


def _one_change_away(
    plan: Plan, chain: ChainState, resting: np.ndarray
) -> Iterator[tuple[str, Tensor]]:
    """Positions that differ in the first element of a site of which no element ever moved."""
    target = plan.target
    for name, lattice in target.discrete.items():
        span = target.unconstrained.spans[name]
        for step in (1, -1) if span.stop > span.start and resting[span].all() else ():
            position = chain.state.position.clone()
            position[span.start] += step
            if 0 <= position[span.start] - lattice.low < (lattice.size or math.inf):
                yield name, position


def _scattered(position: Tensor, block: Block) -> Iterator[Tensor]:
    """Random changes of a block, each larger than the last. A large block is not worth trying."""
    part, random = block.take(position), np.random.default_rng(0)
    for scale in np.geomspace(0.1, 10, _STARTS_TRIED) if len(part) <= _MOST_SCATTERED else ():
        yield block.put(position, part + part.new_tensor(random.normal(0, scale, len(part))))
