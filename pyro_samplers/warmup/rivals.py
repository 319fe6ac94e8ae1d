"""Rival starts, which climb to see whether the chain has missed a better mode."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from ..chains.chain import Chain
from ..geometry import Fit, Metric, as_torch, unit_metric
from ..transitions import Density, scalar
from .climb import climb_each
from .differences import Differenced

_CANDIDATES_PER_RIVAL = 6
_EVALUATIONS, _EVALUATIONS_WITHOUT_GRADIENT = 100, 25


class Rivals:
    """Each method returns the positions reached, and the log densities there."""

    def __init__(self, chain: Chain, density: Density, has_gradient: bool, starts: Tensor) -> None:
        self._chain, self._density, self._starts = chain, density, starts
        self._has_gradient = has_gradient
        self._evaluations = _EVALUATIONS if has_gradient else _EVALUATIONS_WITHOUT_GRADIENT

    def first(self, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
        """Under the chain's own metric, a posterior with one mode brings them home at once."""
        return self._climb(self._starts.numpy(force=True), fit.metric, self._evaluations)

    def more(self, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
        """The best of many new starts. They climb with no metric, as the chain's may not suit."""
        metric = unit_metric(np.ones(fit.positions.shape[1]))
        batches = [self._candidates(fit) for _ in range(_CANDIDATES_PER_RIVAL)]
        heights = np.stack([self._climb(batch, metric, 0)[1] for batch in batches])
        best = np.stack(batches)[heights.argmax(0), np.arange(len(self._starts))]
        return self._climb(best, metric, self._evaluations, probe=0.001)

    def _candidates(self, fit: Fit) -> np.ndarray:
        """Crosses of the first starts, some nearer the origin, between hops from home."""
        random, starts = self._chain.stream.generator, self._starts.numpy(force=True)
        count, size = starts.shape
        crosses = starts[random.integers(count, size=(count, size)), np.arange(size)]
        crosses *= random.choice([0.3, 1.0, 1.0], size=(count, 1))
        hops = random.normal(size=(count, size)) * random.random((count, 1)) * 2
        # A rate that is hundreds of times too high can keep an ODE's solver busy for hours.
        crosses[1::2] = fit.positions[-1] + hops[1::2].clip(-2, 2)
        return crosses

    def _climb(
        self, starts: np.ndarray, metric: Metric, evaluations: int, probe: float = 0.1
    ) -> tuple[np.ndarray, np.ndarray]:
        metric = as_torch(metric, self._starts.device)
        density: Any = self._density
        if not self._has_gradient:
            density = Differenced(density, metric, scalar(probe))
        arguments = self._starts.new_tensor(starts), scalar(evaluations)
        tops, heights = self._chain.call(climb_each, density, metric, *arguments)
        return tops.numpy(force=True), heights.numpy(force=True)
