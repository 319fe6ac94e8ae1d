"""A multi-start search, which moves a chain to any mode that makes its own negligible."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..chains.runner import Runner
from ..chains.state import ChainState
from ..geometry import Dense, Fit, Metric, as_torch, unit_metric
from ..transitions import scalar
from . import constants
from .adaptation import run_stages
from .differences import Differenced
from .explorer import Explorer
from .lbfgs import maximise_each
from .windows import InitialWindows, estimate_of


def multistart(runner: Runner, chain: ChainState, starts: Tensor) -> ChainState:
    """Optimise from dispersed starts, and from more while they end away from the current mode.

    Peaks that may hold comparable mass are left in the chain's ``other_modes``.
    """
    explorer: Explorer = chain.warmup.explorer
    size, fit, others = explorer.size, estimate_of(chain), list[np.ndarray]()
    margin, highest_tried = constants.NEGLIGIBLE_LOG_MASS + size / 4, -math.inf
    if explorer.is_discrete is not None:  # an optimiser would stay with the discrete values
        for start in starts[: constants.STARTS_WITH_DISCRETE_SITES]:
            # One standard deviation is about three standard errors of an estimate of mass.
            noise = estimate_of(chain).log_densities.std()
            chain = _better_of(runner, chain, explorer.block.take(start), margin + noise)
        return chain
    optimiser = _Optimiser(runner, explorer, starts)
    patience, idle = 1 if explorer.has_gradient else 2, 0  # with none, there are fewer starts
    is_small = isinstance(fit.metric, Dense)  # otherwise a peak says little of where mass is
    for iteration in range(constants.MOST_ITERATIONS if is_small else 1):
        peaks, log_densities = optimiser.again(fit) if iteration else optimiser.first(fit)
        offsets = fit.metric.whiten(peaks - fit.positions.mean(0))
        leads = log_densities - fit.log_densities.mean()
        # A Gaussian's peak leads by d/2. A poor mode's wide fit may reach over a better one.
        is_spike = leads > size / 2 + margin
        is_current = (np.square(offsets).sum(1) < 16 + 4 * size) & ~is_spike
        # A mode that differs in a few coordinates may be lost in the sum over all of them.
        if size > constants.MOST_OUTLYING and not iteration:
            unseen = peaks[(leads > 0) & (is_current | (not is_small))]
            others += [peak for peak in unseen if len(outlying(peak, fit.positions))]
        leads[is_current] = -math.inf
        best = leads.argmax()
        if is_small and leads[best] > -constants.WIDER_PEAK - 2 * size:  # if ten times as wide
            others.append(peaks[best])
        if leads[best] > -constants.WIDER_PEAK and log_densities[best] > highest_tried + margin:
            chain = _better_of(runner, chain, starts.new_tensor(peaks[best]), margin)
            highest_tried = log_densities[best]
        has_stayed, fit = estimate_of(chain) is fit, estimate_of(chain)
        # A very high peak with negligible mass is a funnel's neck, and would only be found again.
        if has_stayed and (is_spike[best] or (not iteration and is_current.mean() > 0.3)):
            break
        patience = constants.PATIENCE if leads[best] > -constants.NEARBY_PEAK else patience
        idle = idle + bool(iteration) if has_stayed else 0
        if idle >= patience:
            break
    return chain.noting(other_modes=tuple(others))


def outlying(position: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The few coordinates in which a position is farthest from the draws, of those that are far."""
    distances = np.abs(position - draws.mean(0)) / draws.std(0)
    farthest = np.argsort(-distances)[: constants.MOST_OUTLYING]
    return np.sort(farthest[distances[farthest] > constants.OUTLYING_DISTANCE])


def _better_of(runner: Runner, chain: ChainState, start: Tensor, margin: float) -> ChainState:
    """The chain restarted from ``start`` if it finds more mass there, and else as it was."""
    explorer, fit = chain.warmup.explorer, estimate_of(chain)
    state = explorer.state_at(chain, start)
    if not state.log_density > -math.inf:
        return chain
    budget = constants.RESTART_DRAWS_PER_STEP * chain.warmup.steps
    other = run_stages(runner, explorer.moved_to(chain, state), InitialWindows(budget))
    if estimate_of(other).log_mass() > fit.log_mass() + margin:
        return other
    return chain._replace(warmup=other.warmup._replace(fit=fit))  # its draws still count


class _Optimiser:
    """Runs L-BFGS from several starts, and gives the positions reached and their log densities."""

    def __init__(self, runner: Runner, explorer: Explorer, starts: Tensor) -> None:
        self._runner, self._explorer, self._starts = runner, explorer, starts
        self._evaluations = constants.EVALUATIONS_PER_START
        if not explorer.has_gradient:
            self._evaluations = constants.EVALUATIONS_WITHOUT_GRADIENT

    def first(self, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
        """Use the chain's mass matrix, under which a lone mode is reached at once."""
        return self._optimise(self._starts.numpy(force=True), fit.metric, self._evaluations)

    def again(self, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
        """Use the best of many new starts and no mass matrix, as the chain's may not suit."""
        metric = unit_metric(np.ones(fit.positions.shape[1]))
        batches = [self._candidates(fit) for _ in range(constants.CANDIDATES_PER_START)]
        log_densities = np.stack([self._optimise(batch, metric, 0)[1] for batch in batches])
        best = np.stack(batches)[log_densities.argmax(0), np.arange(len(self._starts))]
        return self._optimise(best, metric, self._evaluations, difference=0.001)

    def _candidates(self, fit: Fit) -> np.ndarray:
        """Crosses of the first starts, some nearer the origin, between hops from the chain."""
        random, starts = self._runner.stream.generator, self._starts.numpy(force=True)
        count, size = starts.shape
        crosses = starts[random.integers(count, size=(count, size)), np.arange(size)]
        crosses *= random.choice([0.3, 1.0, 1.0], size=(count, 1))
        hops = random.normal(size=(count, size)) * random.random((count, 1)) * 2
        # A rate that is hundreds of times too high can keep an ODE's solver busy for hours.
        crosses[1::2] = fit.positions[-1] + hops[1::2].clip(-2, 2)
        return crosses

    def _optimise(
        self, starts: np.ndarray, metric: Metric, evaluations: int, difference: float = 0.1
    ) -> tuple[np.ndarray, np.ndarray]:
        metric = as_torch(metric, self._starts.device)
        density: Any = self._explorer.density
        if not self._explorer.has_gradient:
            density = Differenced(density, metric, scalar(difference))
        arguments = self._starts.new_tensor(starts), scalar(evaluations)
        peaks, log_densities = self._runner.call(maximise_each, density, metric, *arguments)
        return peaks.numpy(force=True), log_densities.numpy(force=True)
