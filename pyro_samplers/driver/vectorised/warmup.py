"""Warm-up for a batch: a pilot chain adapts alone, and the others burn in with its tuning.

No chain takes another's position, so R-hat still compares chains from dispersed starts.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...chains.evaluation import exploring
from ...chains.runner import capacity
from ...chains.state import ChainState
from ...compiler import map_leaves
from ...geometry import Metric, as_torch
from ...kernels.chain import warmup
from ...transitions import Block, Conditional, Density, State, hooks, scalar
from ...transitions.state import ONE, map_parts, parts_of
from ...transitions.tempering import Ladder
from ...warmup import constants
from ...warmup.differences import Differenced
from ...warmup.modes.lbfgs import maximise
from ...warmup.windows import estimate_of
from .batcher import Batch, Batcher

Positions = dict[int, Tensor]

_EFFECTIVE_DRAWS = 20  # of burn-in, at least
_LEAST_GAIN = 1e-8  # of a step of L-BFGS: far out, the bulk's mass matrix makes any slope seem flat


def warm_up(batcher: Batcher) -> Generator[None, None, Batch]:
    """Warm up the chains that need it. Yields after each of a pilot's windows, to show progress.

    Those that stay far below the pilot's log density go again, with the first of them as pilot. It
    weighs their mode, and if it leaves for a better one they take new starts.
    """
    waiting = {n: chain for n, chain in enumerate(batcher.chains.states) if chain.warmup.schedule}
    done: Batch = {}
    while waiting:
        number = min(waiting)
        pilot = waiting.pop(number)
        while pilot.warmup.schedule:
            tuned, pilot = pilot, warmup(pilot, batcher.runners[number])
            batcher.chains.warmup_steps_done[number] = pilot.warmup.steps_done
            yield
        positions = {n: chain.state.position for n, chain in waiting.items()}
        if waiting and tuned.warmup.fit is not None:
            positions = _ascended(batcher, tuned, positions)
            if done and not batcher.chains.plan.target.discrete:
                positions = _restarted(batcher, number, tuned, positions)
        batch = {number: pilot} | _following(batcher, tuned, pilot, waiting, positions)
        lost: list[int] = []
        if waiting and pilot.warmup.draws_made:
            batch, lost = _burnt_in(batcher, batch, pilot)
        waiting = {n: waiting[n]._replace(state=batch.pop(n).state) for n in lost}
        done |= {n: x._replace(transition=hooks.frozen(x.transition)) for n, x in batch.items()}
    thinning = max([chain.thinning for chain in done.values()], default=1)  # which all wait for
    return {number: chain._replace(thinning=thinning) for number, chain in done.items()}


class _Capped(NamedTuple):
    """A density cut off at a level, so that an optimiser stops in the bulk and not in a neck."""

    density: Density
    level: Tensor

    def __call__(self, position: Tensor) -> State:
        state = self.density(position)
        gradient = state.gradient * (state.log_density < self.level)
        return state._replace(log_density=state.log_density.minimum(self.level), gradient=gradient)


@exploring()
def _ascended(batcher: Batcher, pilot: ChainState, starts: Positions) -> Positions:
    """Optimise each start, until it is as high as a typical draw of the pilot."""
    explorer, fit, target = pilot.warmup.explorer, estimate_of(pilot), batcher.chains.plan.target
    density = _Capped(explorer.density, scalar(float(np.median(fit.log_densities))))
    evaluations = scalar(constants.INITIAL_DRAWS_PER_STEP * pilot.warmup.steps)
    shared = (
        density,
        explorer.block,
        explorer.has_gradient,
        as_torch(fit.metric, target.device),
        evaluations,
    )
    ends = batcher.call(_ascend, {n: (start, *shared) for n, start in starts.items()})
    return dict(zip(starts, ends, strict=True))


def _ascend(
    start: Tensor,
    density: Density,
    block: Block,
    has_gradient: bool,
    metric: Metric,
    evaluations: Tensor,
) -> Tensor:
    objective: Any = Conditional(density, block, start)
    if not has_gradient:
        objective = Differenced(objective, metric, scalar(constants.DIFFERENCE))
    end = maximise(objective, metric, block.take(start), evaluations, ONE, _LEAST_GAIN)[0]
    return block.put(start, end)


@exploring()
def _restarted(batcher: Batcher, number: int, pilot: ChainState, positions: Positions) -> Positions:
    """Try other starts for the chains that are far below the pilot, and keep each one's best."""
    density, floor = pilot.warmup.explorer.density, _floor(estimate_of(pilot).log_densities, pilot)
    best = _states(batcher, density, positions)
    for _ in range(constants.STARTS):
        if not (low := [n for n, state in best.items() if state.log_density < floor]):
            break
        starts = batcher.runners[number].call(batcher.chains.plan.target.draw_dispersed, len(low))
        ends = _ascended(batcher, pilot, dict(zip(low, starts, strict=True)))
        found = _states(batcher, density, ends)
        best |= {n: x for n, x in found.items() if x.log_density > best[n].log_density}
    return {n: state.position for n, state in best.items()}


def _following(
    batcher: Batcher, tuned: ChainState, pilot: ChainState, batch: Batch, positions: Positions
) -> Batch:
    """The chains at those positions, with the pilot's transition before it was frozen."""

    def following(chain: ChainState, state: State) -> ChainState:
        def with_own_replicas(ladder: Ladder) -> Ladder:
            own = ladder.density(state.position)
            return ladder._replace(replicas=map_leaves(Tensor.expand_as, own, ladder.replicas))

        transition = tuned.transition
        if is_tempered:
            transition = map_parts(transition, Ladder, with_own_replicas)
        return chain._replace(
            transition=transition, state=state, thinning=pilot.thinning, warmup=findings
        )

    findings = pilot.warmup._replace(other_modes=(), values=())
    is_tempered = any(parts_of(tuned.transition, Ladder))
    states = _states(batcher, batcher.chains.plan.density, positions)
    return {number: following(batch[number], state) for number, state in states.items()}


def _burnt_in(batcher: Batcher, batch: Batch, pilot: ChainState) -> tuple[Batch, list[int]]:
    """Also returns the numbers of the chains that end far below the first, which is the pilot."""
    steps, time = pilot.warmup.steps, pilot.warmup.autocorrelation_time / pilot.thinning
    draws = min(steps, max(steps // 4, math.ceil(_EFFECTIVE_DRAWS * max(time, 1))))
    count = min(draws, capacity(pilot))
    thinning = draws // count * pilot.thinning
    made = batcher.run({n: chain._replace(thinning=thinning) for n, chain in batch.items()}, count)
    floor = _floor(made[min(batch)][1].states.log_density, pilot)
    lost = [n for n, (_, x) in made.items() if x.states.log_density[count // 2 :].max() < floor]
    return {
        n: chain._replace(thinning=pilot.thinning).noting(
            values=(*chain.warmup.values, trace.states.values)
        )
        for n, (chain, trace) in made.items()
    }, lost


def _floor(log_densities: np.ndarray, chain: ChainState) -> float:
    """Below the least of them by about three standard deviations of a Gaussian's log density."""
    return log_densities.min() - 2 - 2 * math.sqrt(len(chain.state.position))


def _states(batcher: Batcher, density: Density, positions: Positions) -> dict[int, State]:
    found = batcher.call(density, {number: (x,) for number, x in positions.items()})
    return dict(zip(positions, found, strict=True))
