"""Transitions made of others. Each leaves the target invariant if its parts do."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler import call_stacked, known, repeat, when
from ..geometry import Fit
from .state import NEVER, State, Stats, Transition, advance

# A part that seldom helps may still be the only way out of a tail.
_LEAST_SHARE = 0.3


def draw_index(weights: Tensor, like: Tensor) -> Tensor:
    """Draw an index with the given probabilities.

    ``weights`` sum to 1, and ``like`` is a scalar of the chain's.
    """
    return (torch.rand_like(like) >= weights.cumsum(0)[:-1]).sum()


class Composition(NamedTuple):
    """A composition of transitions, which applies each part in turn."""

    parts: tuple[Transition, ...]

    def step(self, state: State) -> tuple[Composition, State, Stats]:
        parts, stats = [], Stats()
        for part in self.parts:
            part, state, stats = advance((part, state, stats))
            parts.append(part)
        return Composition(tuple(parts)), state, stats


class Repeated(NamedTuple):
    """A transition that applies another a number of times."""

    transition: Transition
    times: Tensor

    def step(self, state: State) -> tuple[Repeated, State, Stats]:
        transition, state, stats = repeat(self.times, advance, (self.transition, state, Stats()))
        return Repeated(transition, self.times), state, stats


class RandomScan(NamedTuple):
    """A mixture of transitions, which applies one part picked at random.

    Learned weights follow how far each part moves the chain.
    """

    parts: tuple[Transition, ...]
    weights: Tensor
    learns: bool
    scale: Tensor  # of each coordinate
    travel: Tensor  # the sum of each part's squared jumps
    uses: Tensor

    @staticmethod
    def of(parts: tuple[Transition, ...], weights: Any, position: Tensor) -> RandomScan:
        """Build the mixture. Warm-up learns the ``weights`` if they are None."""
        given = position.new_tensor([1.0] * len(parts) if weights is None else weights)
        unused = torch.zeros_like(given)
        scale = torch.ones_like(position)
        return RandomScan(parts, given / given.sum(), weights is None, scale, unused, unused)

    def step(self, state: State) -> tuple[RandomScan, State, Stats]:
        index = draw_index(self.weights, state.log_density)
        if known(self.uses[0].isinf()):  # frozen, so only the part itself has work to do
            parts, chosen = list(self.parts), int(index)
            parts[chosen], state, stats = parts[chosen].step(state)
            return self._replace(parts=tuple(parts)), state, stats
        picked = torch.arange(len(self.parts), device=index.device) == index
        parts, moved, stats = [], state, Stats()
        for part, is_picked in zip(self.parts, picked, strict=True):
            part, moved, stats = when(is_picked, advance, (part, moved, stats))
            parts.append(part)
        jump = ((moved.position - state.position) / self.scale).square().mean()
        travel, uses = self.travel + picked * jump, self.uses + picked
        return self._replace(parts=tuple(parts), travel=travel, uses=uses), moved, stats

    def fitted(self, fit: Fit) -> RandomScan:
        scale = np.ones(len(self.scale))
        scale[slice(None) if fit.columns is None else fit.columns] = fit.metric.scale
        return self._replace(scale=self.scale.new_tensor(scale))

    def evened(self) -> RandomScan:
        """Give the parts equal weights, so that a short trial meets every one."""
        return self._replace(weights=torch.full_like(self.weights, 1 / len(self.parts)))

    def frozen(self) -> RandomScan:
        return self._replace(uses=self.uses + NEVER)

    def tuned(self, trace: Any) -> RandomScan:
        if not self.learns:
            return self
        reach = self.travel.numpy(force=True) / np.maximum(self.uses.numpy(force=True), 1) + 1e-300
        scores = (reach / reach.max()) ** 2
        weights = (1 - _LEAST_SHARE) * scores / scores.sum() + _LEAST_SHARE / len(scores)
        return self._replace(weights=self.weights.new_tensor(weights))


def step_batch(transition: Transition, states: State, count: int = 1) -> tuple[State, Stats]:
    """Make ``count`` steps from each row of ``states``, each chain with noise of its own.

    The transition's density must suit ``torch.vmap``: one of a ``CompiledModel`` on the torch
    back end, or one that takes its gradient by ``torch.func``. What the transition learns is
    dropped. The statistics are sums over the steps, with a row for each chain.
    """

    def steps(transition: Transition, state: State) -> tuple[State, Stats]:
        return repeat(count, advance, (transition, state, Stats()))[1:]

    return call_stacked(steps, transition, states)
