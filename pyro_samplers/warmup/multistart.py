"""A multi-start search, which moves a chain to any mode that makes its own negligible."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from ..chains.compiled_model import CompiledModel
from ..chains.runner import Runner
from ..chains.state import ChainState
from ..compiler import Native
from ..geometry import Dense, Fit, Metric, unit_metric
from . import constants
from .adaptation import run_stages
from .explorer import Explorer
from .peaks import Peaks, is_same_peak, is_within_mode, maximise_from
from .windows import InitialWindows, estimate_of


def dispersed_starts(compiled: CompiledModel, steps: int) -> Tensor:
    """The positions that ``multistart`` needs. Only native code can make use of many."""
    many = constants.MOST_DISPERSED_CELLS // compiled.target.unconstrained.size * compiled.native
    count = max(_first_count(bool(compiled.with_gradient)), min(many, constants.MOST_DISPERSED))
    return compiled.target.draw_dispersed(count if steps else 0)


def multistart(runner: Runner, chain: ChainState, starts: Tensor) -> ChainState:
    """Optimise from dispersed starts, and from ever more while that is cheap and finds new peaks.

    Peaks that may hold comparable mass are left in the chain's ``other_modes``, the highest first.
    """
    explorer: Explorer = chain.warmup.explorer
    size, fit, others = explorer.size, estimate_of(chain), list[tuple[float, np.ndarray]]()
    margin, highest_tried = constants.NEGLIGIBLE_LOG_MASS + size / 4, -math.inf
    if explorer.is_discrete is not None:  # an optimiser would stay with the discrete values
        for start in starts[: constants.STARTS_WITH_DISCRETE_SITES]:
            # One standard deviation is about three standard errors of an estimate of mass.
            noise = estimate_of(chain).log_densities.std()
            chain = _better_of(runner, chain, explorer.block.take(start), margin + noise)[0]
        return chain
    search = _Search(runner, explorer, starts.numpy(force=True), chain.warmup.steps)
    patience, idle = 1 if explorer.has_gradient else 2, 0  # with none, there are fewer starts
    gain = min(margin, constants.NEGLIGIBLE_LOG_MASS + math.sqrt(size / 2))  # worth another try
    is_small = isinstance(fit.metric, Dense)  # otherwise a peak says little of where mass is
    for iteration in range(constants.MOST_ITERATIONS):
        peaks, log_densities, _ = search.next_peaks(fit)
        leads = log_densities - fit.log_densities.mean()
        # A Gaussian's peak leads by d/2. A poor mode's wide fit may reach over a better one.
        is_spike = leads > size / 2 + margin
        is_current = is_within_mode(peaks, fit.positions.mean(0), fit.metric) & ~is_spike
        # A mode that differs in a few coordinates may be lost in the sum over all of them.
        if size > constants.MOST_OUTLYING:
            unseen = np.flatnonzero((leads > 0) & (is_current | (not is_small)))
            unseen = unseen[np.argsort(-leads[unseen])[: constants.STARTS]]
            far = [i for i in unseen if len(outlying(peaks[i], fit.positions))]
            others += [(log_densities[i], peaks[i]) for i in far]
        leads[is_current] = -math.inf
        best = leads.argmax()
        if is_small and leads[best] > -constants.WIDER_PEAK - 2 * size:  # if ten times as wide
            others.append((log_densities[best], peaks[best]))
        if leads[best] > -constants.WIDER_PEAK and log_densities[best] > highest_tried + gain:
            chain, there = _better_of(runner, chain, starts.new_tensor(peaks[best]), margin)
            highest_tried = log_densities[best]
            # A very high peak that holds no draws or no mass is a funnel's neck, and would only be
            # found again.
            if is_spike[best] and there is not estimate_of(chain):
                has_slid = highest_tried > there.log_densities.mean() + size / 2 + margin
                if has_slid or there.log_mass() < fit.log_mass() - margin:
                    break
        has_stayed, fit = estimate_of(chain) is fit, estimate_of(chain)
        if not is_small or (has_stayed and not iteration and is_current.mean() > 0.3):
            patience = 0
        elif leads[best] > -constants.NEARBY_PEAK and (patience or not has_stayed):
            patience = constants.PATIENCE
        idle = idle + bool(iteration) if has_stayed else 0
        if idle >= patience and not search.is_worth_going_on:
            break
    others.sort(key=lambda other: -other[0])
    return chain.noting(other_modes=tuple(peak for _, peak in others[: constants.MOST_ITERATIONS]))


def outlying(position: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The few coordinates in which a position is farthest from the draws, of those that are far."""
    distances = np.abs(position - draws.mean(0)) / draws.std(0)
    farthest = np.argsort(-distances)[: constants.MOST_OUTLYING]
    return np.sort(farthest[distances[farthest] > constants.OUTLYING_DISTANCE])


def _better_of(
    runner: Runner, chain: ChainState, start: Tensor, margin: float
) -> tuple[ChainState, Fit]:
    """The chain, restarted from ``start`` if it finds more mass there, and the fit made there."""
    explorer, fit = chain.warmup.explorer, estimate_of(chain)
    state = explorer.state_at(chain, start)
    if not state.log_density > -math.inf:
        return chain, fit
    budget = constants.RESTART_DRAWS_PER_STEP * chain.warmup.steps
    other = run_stages(runner, explorer.moved_to(chain, state), InitialWindows(budget))
    there = estimate_of(other)
    if explorer.is_discrete is None:  # the errors of coordinates that both fits agree on cancel
        scale = fit.metric.scale
        has_moved = np.abs(there.positions.mean(0) - fit.positions.mean(0)) > 3 * scale
        differs = has_moved | (np.abs(np.log(there.metric.scale / scale)) > 0.1)
        margin -= max((~differs).sum() / 4 - fit.log_densities.std(), 0)
    if there.log_mass() > fit.log_mass() + margin:
        return other, there
    return chain._replace(warmup=other.warmup._replace(fit=fit)), there  # its draws still count


def _first_count(has_gradient: bool) -> int:
    return constants.STARTS if has_gradient else constants.STARTS_WITHOUT_GRADIENT


class _Search:
    """Rounds of optimisation. On a rugged density they double in size, while a budget lasts.

    The budget is an amount of work. An evaluation through torch is too dear to have any.
    """

    def __init__(self, runner: Runner, explorer: Explorer, starts: np.ndarray, steps: int) -> None:
        self._runner, self._explorer, self._starts = runner, explorer, starts
        self._count = _first_count(explorer.has_gradient)
        self._evaluations = constants.EVALUATIONS_PER_START
        cost = self._evaluations // 4  # of a start, in evaluations
        if not explorer.has_gradient:
            self._evaluations = constants.EVALUATIONS_WITHOUT_GRADIENT
            cost = self._evaluations * explorer.size // 2
        work = explorer.density.work if isinstance(explorer.density, Native) else math.inf
        work += constants.WORK_PER_EVALUATION + constants.WORK_PER_COORDINATE * explorer.size
        work *= cost + constants.MOST_CANDIDATES_PER_START
        self._starts_left = int(constants.SEARCH_WORK_PER_STEP * steps / work)
        self._converged: list[float] = []  # the share of each round
        self._seen, self._heights = list[np.ndarray](), list[float]()  # of distinct peaks
        self._is_rugged = self._has_found_more = False

    @property
    def is_worth_going_on(self) -> bool:
        """Whether the last round found a new peak, and the budget allows a larger one."""
        return self._is_rugged and self._has_found_more and self._starts_left > 2 * self._count

    def next_peaks(self, fit: Fit) -> Peaks:
        """Later rounds mostly do without the chain's mass matrix, which may not suit elsewhere."""
        count, candidates, rounds = (
            self._count,
            constants.CANDIDATES_PER_START,
            len(self._converged),
        )
        is_scaled = not rounds or (self.is_worth_going_on and rounds % 2 == 0)
        if self.is_worth_going_on:
            most = max(count, constants.MOST_CELLS_OF_STARTS // self._explorer.size)
            count = min(count << rounds, self._starts_left, constants.MOST_STARTS, most)
            candidates = constants.MOST_CANDIDATES_PER_START
        starts = self._starts[:count]
        if rounds:
            batches = self._candidates(fit, candidates, count)
            screened = self._optimise(np.concatenate(batches), fit.metric, 0).log_densities
            starts = batches[screened.reshape(candidates, count).argmax(0), np.arange(count)]
        peaks = self._optimise(starts, fit.metric if is_scaled else None, self._evaluations)
        self._starts_left -= count
        self._converged.append(peaks.has_converged.mean())
        self._has_found_more = self._add_new(peaks, fit.metric)
        self._is_rugged = self._is_rugged or (self._has_found_more and self._proves_rugged(fit))
        return peaks

    def _optimise(self, starts: np.ndarray, metric: Metric | None, evaluations: int) -> Peaks:
        step = constants.UNSCALED_DIFFERENCE if metric is None else constants.DIFFERENCE
        metric = metric or unit_metric(np.ones(starts.shape[1]))
        density, difference = self._explorer.density, None if self._explorer.has_gradient else step
        return maximise_from(self._runner, density, metric, starts, evaluations, difference)

    def _add_new(self, peaks: Peaks, metric: Metric) -> bool:
        """Keep the highest few, if any are new. Equal heights show a plateau or a symmetry."""
        positions, heights, is_new = peaks
        known = len(self._seen)
        for index in range(known + constants.MANY_PEAKS + 1):
            if not is_new.any():
                break
            if index >= known:
                best = np.where(is_new, heights, -math.inf).argmax()
                self._seen.append(positions[best])
                self._heights.append(heights[best])
            is_new = is_new & (np.abs(heights - self._heights[index]) > constants.EQUAL_HEIGHT)
            if is_new.any():
                is_new &= ~is_same_peak(positions, self._seen[index], metric)
        return len(self._seen) > max(known, 1)

    def _proves_rugged(self, fit: Fit) -> bool:
        """Whether there are many other peaks or a high one, and not just a failing optimiser."""
        heights, high = np.array(self._heights), fit.log_densities.mean() - constants.HIGH_PEAK

        def are_telling(heights: np.ndarray) -> bool:
            return len(heights) > constants.MANY_PEAKS or (heights > high).sum() > 1

        is_reliable = np.mean(self._converged) >= constants.LEAST_SHARE_CONVERGED
        if not (is_reliable and are_telling(heights) and self._starts_left > 2 * self._count):
            return False
        again = self._optimise(np.stack(self._seen), None, self._evaluations).log_densities
        return are_telling(heights[again < heights + constants.WIDER_PEAK])

    def _candidates(self, fit: Fit, batches: int, count: int) -> np.ndarray:
        """Batches of positions, in which the candidates of one start have the same row.

        In turn, rows are dispersed, are hops from the chain, and are the chain with one coordinate
        dispersed. None is beyond the first starts or far from the chain, as a rate that is hundreds
        of times too high can keep an ODE's solver busy for hours.
        """
        random, here = self._runner.stream.generator, fit.positions[-1]
        ordered, columns = np.sort(self._starts, 0), np.arange(len(here))
        ranks = random.random((batches, count, len(here))) * (len(ordered) - 1)
        below = ranks.astype(int)
        found = ordered[below, columns] + (ranks - below) * np.diff(ordered, axis=0)[below, columns]
        found[:, ::3] *= random.choice([0.3, 1.0, 1.0], size=found[:, ::3, :1].shape)
        hops = random.normal(size=found[:, 1::3].shape) * random.random(found[:, 1::3, :1].shape)
        found[:, 1::3] = here + (2 * hops).clip(-2, 2)
        # Of many coordinates, those in which the known peaks differ are the ones worth trying.
        spread = np.stack([*self._seen, fit.positions.mean(0)]).std(0) / fit.metric.scale
        weights = np.nan_to_num(spread).clip(0.01, 3) ** 2
        chosen = random.choice(columns, (count // 3, 1), p=weights / weights.sum())
        found[:, 2::3] = np.where(columns == chosen, found[:, 2::3], here)
        return found
