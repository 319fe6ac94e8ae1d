"""Holds native code to torch, at a run's draws and around them.

Torch's own result settles most points. Where it differs, the cause may be torch's float32, so the
model is run again in float64. Where that differs too, the cause may be a density so ill-conditioned
that no two computations agree, which shows when the position changes in its last bits.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler import CompilerFault, Guarded, Native, as_if_precise, precisely
from ..compiler.collector import collector_paused
from ..target import Target, listed
from ..transitions import State
from .evaluation import OVERFLOW, Evaluator, exploring

TOLERANCE = 0.02  # in nats, and as a share of a gradient's or a value's usual size

_MOST_DRAWS, _MOST_NEIGHBOURS = 24, 192
_STRETCHES = (2.0, -2.0)  # of a draw's distance from the centre
_LEAST_WORK = 3 * 10**8  # elements that torch may read and write, however short the run
_SHARE_OF_RUN = 0.005
_WORK_PER_OPERATOR = 15_000  # as elements
_WORK_PER_BATCH = 2**24
_COST_OF_FLOAT64 = 4  # over a plain evaluation
_MOST_REEXAMINED = 3


@collector_paused()
@np.errstate(all="ignore")
def verify(
    evaluator: Evaluator, densities: list[Native], draws: np.ndarray, evaluations: float
) -> None:
    """Raise ``CompilerFault`` unless each density agrees with the evaluator.

    Args:
        draws: Positions from all over the run, one in each row.
        evaluations: How many the run took. A longer run can afford more points.
    """
    native = densities[0]
    batch = 0 if native.has_long_scan else _WORK_PER_BATCH // native.elements
    torch_rows = _TorchRows(evaluator, native, batch)
    budget = max(_LEAST_WORK, _SHARE_OF_RUN * evaluations * native.cells)
    points = _points(evaluator.target, draws)[: max(int(budget / native.elements), 2)]
    points = _with_every_path(points, densities, draws)
    points, expected = torch_rows.affordable(points, budget)
    for density in densities:
        found = _rows(density, points)
        misfit = _Misfit(found, evaluator.target)
        scores, most = misfit(slice(None), expected), budget / _COST_OF_FLOAT64 / native.elements
        suspects = _worst(scores, max(int(most), 1))
        if not len(suspects):
            continue
        # Where the gradients agree, float64 need not repeat them, which halves time and memory.
        width, rerun = 1 + evaluator.target.constrained.size, torch_rows
        if misfit(suspects, np.c_[found[suspects, :width], expected[suspects, width:]]).max() > 1:
            width = expected.shape[1]
        else:
            rerun = _TorchRows(replace(evaluator, with_gradient=False), native, torch_rows.batch)
        expected[suspects, :width] = rerun.precise(points[suspects], expected[suspects, :width])
        for row in suspects[_worst(misfit(suspects, expected[suspects]), _MOST_REEXAMINED)]:
            reference, noise = torch_rows.with_noise(points[row])
            if misfit([row], reference, noise)[0] > 1:
                raise CompilerFault(misfit.describe(row, reference, noise))


def _worst(scores: np.ndarray, most: int) -> np.ndarray:
    """The indices of the largest scores above 1."""
    return np.argsort(-scores)[: min((scores > 1).sum(), most)]


def spaced(draws: np.ndarray, count: int = _MOST_DRAWS) -> np.ndarray:
    """At most so many rows, evenly spaced from the first to the last."""
    if len(draws) <= count:
        return draws.copy()
    return draws[np.arange(count) * (len(draws) - 1) // (count - 1)]


def _points(target: Target, draws: np.ndarray) -> np.ndarray:
    """The points to check, in an order of which any start is a fair sample.

    A chain never goes where native code wrongly makes the density small. So beside the draws there
    are points further out, and points with other discrete values.
    """
    random, is_discrete = np.random.default_rng(0), target.is_discrete.numpy(force=True)
    own = random.permutation(spaced(draws))
    kinds = [own]
    if len(own) > 1 and not is_discrete.all():
        centre, factors = np.median(own, axis=0), np.resize(_STRETCHES, (len(own), 1))
        twice = own.repeat(2, 0)[: len(own)]
        kinds.append(np.where(is_discrete, twice, centre + factors * (twice - centre)))
    if target.discrete:
        kinds.append(_neighbours(target, own, random))
    turns = np.concatenate([np.arange(len(kind)) / len(kind) for kind in kinds])
    points = np.concatenate(kinds)[np.argsort(turns, kind="stable")]
    # A tie may need one combination of many discrete values, which few draws are likely to have.
    if is_discrete.sum() > 1:
        points = np.concatenate([points, _combinations(own, is_discrete, random)])
    return points


def _with_every_path(points: np.ndarray, densities: list[Native], draws: np.ndarray) -> np.ndarray:
    """The points, with one for each later path of a density after the first two.

    It is a little off the one that the path was recorded at, where a frozen value would not show.
    """
    guarded = [density for density in densities if isinstance(density, Guarded)]
    recorded = [args[0].numpy() for density in guarded for args in density.examples[1:]]
    moved = [np.where(x % 1 == 0, x, x + 0.05 * (draws[-1] - x)) for x in recorded]
    return np.vstack([points[:2], *moved, points[2:]])


def _combinations(
    draws: np.ndarray, is_discrete: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Draws in which a few discrete values are taken from other draws."""
    own, other = draws[random.integers(len(draws), size=(2, _MOST_NEIGHBOURS))]
    is_taken = is_discrete & (random.random(size=own.shape) < 4 / is_discrete.sum())
    return np.where(is_taken, np.asarray(other), own)


def _neighbours(target: Target, draws: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draws with a discrete site, or one element of it, moved on to each of its other values."""
    moves = []
    for name, lattice in target.discrete.items():
        span = target.unconstrained.spans[name]
        columns = np.arange(span.start, span.stop)
        alone = random.permutation(columns)[: 8 * (len(columns) > 1)]
        steps = np.arange(1, lattice.size) if lattice.size else np.r_[-8:0, 1:9]
        for step in random.permutation(steps)[:_MOST_NEIGHBOURS]:
            moves += [(lattice, where, step) for where in (columns, *alone)]
    chosen = random.permutation(len(moves))[:_MOST_NEIGHBOURS]
    points = draws[:1].repeat(len(chosen), 0) if len(moves) > len(draws) else draws[: len(chosen)]
    points = np.resize(points, (len(chosen), draws.shape[1]))
    for point, index in zip(points, chosen, strict=True):
        lattice, where, step = moves[index]
        moved = point[where] + step
        point[where] = lattice.low + (moved - lattice.low) % lattice.size if lattice.size else moved
    return points


class _Misfit:
    """How far native code is from torch at each point, where over 1 is too far.

    A row holds the log density, the values, and then any gradient.
    """

    def __init__(self, found: np.ndarray, target: Target) -> None:
        self.found, self.target = found, target
        self.peak = np.nanmax(np.r_[found[:, 0], -1e300])
        self.negligible = self.peak - 100 - 10 * target.unconstrained.size
        usual = np.nan_to_num(found[found[:, 0] > self.peak - 20 - target.unconstrained.size])
        usual = usual if len(usual) else np.zeros_like(found)
        self.sizes = np.abs(usual).mean(0)
        values = slice(1, 1 + target.constrained.size)
        self.sizes[values] = usual[:, values].std(0)
        self.sizes[0] = 1.0

    def __call__(self, rows: Any, expected: np.ndarray, noise: Any = 0.0) -> np.ndarray:
        return self._shares(rows, expected, noise).max(1)

    def describe(self, row: int, expected: np.ndarray, noise: np.ndarray) -> str:
        shares, size = self._shares([row], expected, noise)[0], self.target.constrained.size
        column = 0 if shares[0] > 1 else int(shares.argmax())
        what = "the log density"
        if column:
            is_value = column <= size
            layout = self.target.constrained if is_value else self.target.unconstrained
            index = column - 1 - size * (not is_value)
            sites = [name for name, span in layout.spans.items() if span.start <= index < span.stop]
            what = f"the {'value' if is_value else 'gradient'} of {listed(sites)}"
        found = self.found[row, column]
        return f"native code gave {found:.9g} for {what}, and torch {expected[0, column]:.9g}"

    def _shares(self, rows: Any, expected: np.ndarray, noise: Any) -> np.ndarray:
        found = self.found[rows]
        columns = slice(found.shape[1])
        expected, noise = expected[:, columns], np.broadcast_to(noise, expected.shape)[:, columns]
        ours, torchs = (np.where(x[:, 0] < OVERFLOW, x[:, 0], -math.inf) for x in (found, expected))
        allowed = TOLERANCE * self.sizes + 1e-5 * np.abs(expected) + 1e-12
        allowed[:, 0] = TOLERANCE + 1e-5 * np.abs(self.peak - ours)
        shares = np.abs(found - expected) / (allowed + np.nan_to_num(noise))
        matters = np.maximum(ours, torchs) > self.negligible
        # Where torch has no finite gradient, any will do.
        shares = np.where(matters[:, None] & np.isfinite(expected), shares, shares * 0)
        shares[:, 1:] = np.nan_to_num(shares[:, 1:], nan=0.0)
        gap = np.abs(ours - torchs) / (allowed[:, 0] + np.nan_to_num(noise[:, 0]))
        shares[:, 0] = np.where(np.isfinite(gap), gap, np.where(matters, math.inf, 0.0))
        return shares


class _TorchRows:
    """Torch's results at many points: under ``vmap`` if the model allows it, else one by one."""

    def __init__(self, evaluator: Evaluator, native: Native, batch: int) -> None:
        self.evaluator, self.native, self.batch = evaluator, native, batch

    def affordable(self, points: np.ndarray, budget: float) -> tuple[np.ndarray, np.ndarray]:
        """The first points, as many as the budget allows, and torch's own results there."""
        batches = min(budget / (_WORK_PER_OPERATOR * self.native.operators), len(points))
        points = points[: max(int(batches), 1) * self.batch] if self.batch >= 4 else points
        with as_if_precise():
            rows = self._batched(lambda f, x: f(x), points)
            if rows is None:
                each = self.native.elements + _WORK_PER_OPERATOR * self.native.operators
                points = points[: max(int(min(budget / each, len(points))), 2)]
                rows = np.stack([self._at(self._one, point) for point in points])
        return points, rows

    def precise(self, points: np.ndarray, plain: np.ndarray) -> np.ndarray:
        both = self._batched(lambda f, x: torch.cat(precisely(f, x), -1), points)
        if both is None:
            pair = partial(self._at, lambda x: torch.cat(precisely(self._one, x)), parts=2)
            both = np.stack([pair(point) for point in points])
        rounded, precise = np.split(both, 2, axis=1)
        # Only rounding is excused. A model may do something else when a mode watches it.
        changed = np.abs(plain - rounded) > 1e-4 * np.abs(plain) + TOLERANCE / 2
        changed[:, 0] = np.abs(plain[:, 0] - rounded[:, 0]) > TOLERANCE / 2
        is_usable = (precise[:, :1] < math.inf) & ~(changed & np.isfinite(plain))
        return np.where(is_usable, precise, plain)

    def with_noise(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The precise result without ``vmap``, and a bound on its rounding error."""
        self.batch, is_discrete = 0, self.evaluator.target.is_discrete.numpy(force=True)
        steps = np.random.default_rng(0).normal(size=(8, len(point))) * np.arange(8)[:, None] ** 3
        points = point + np.spacing(np.abs(point).clip(1)) * steps * ~is_discrete
        rows = self.precise(points, self.affordable(points, math.inf)[1])
        noise = 10 * np.ptp(rows, axis=0) + 16 * np.spacing(np.abs(rows[0]))
        return rows[:1], noise[None]

    def _batched(self, run: Callable[..., Tensor], points: np.ndarray) -> np.ndarray | None:
        if self.batch < 4:
            return None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of operators that vmap has to loop over
                batches = torch.from_numpy(points).split(self.batch)
                return torch.cat([run(self._many, batch) for batch in batches]).numpy()
        except Exception:  # a single point shows whether the fault is the model's
            self.batch = 0
            return None

    def _many(self, positions: Tensor) -> Tensor:
        evaluator = self.evaluator
        with torch.inference_mode(False), torch.set_grad_enabled(evaluator.with_gradient):
            positions = positions.clone().requires_grad_(evaluator.with_gradient)
            log_density, _, values = torch.vmap(evaluator.target.evaluate)(positions)
            parts = [log_density[:, None], values]
            if evaluator.with_gradient:
                parts.append(evaluator.backward(log_density.sum(), positions))
        return torch.cat(parts, 1).detach()

    def _one(self, position: Tensor) -> Tensor:
        return _row(self.evaluator.raw(position))

    def _at(self, run: Callable[[Tensor], Tensor], point: np.ndarray, parts: int = 1) -> np.ndarray:
        position = torch.from_numpy(point)
        try:
            return run(position).numpy()
        except Exception:  # the point may be one that no chain would try
            return _row(self.evaluator.impossible(position)).repeat(parts).numpy()


def _row(state: State) -> Tensor:
    return torch.cat([state.log_density[None], state.values, state.gradient])


def _rows(density: Native, points: np.ndarray) -> np.ndarray:
    with exploring():
        state = density.each(points)
    return np.column_stack([state.log_density, state.values, state.gradient])
