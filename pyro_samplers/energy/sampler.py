"""Draws from an energy that keeps changing: a buffer of MALA chains, moved in batches."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..geometry import Diagonal
from ..transitions import MALA, State, StepSize, step_batch
from ..transitions.state import acceptance_of
from .clusters import Clusters
from .networks import Network, energies, evaluating

_TARGET_ACCEPTANCE = 0.6
_LONGEST_STEP = 2.0  # in standard deviations of the data. An untrained energy is nearly flat.
_JITTER = 0.2  # of a step's logarithm
_DAMPING = 4  # as so many more chains in each cluster, which accept at the target rate


class ReplayBuffer:
    """Persistent MALA chains that follow an energy as it is trained.

    For each draw a chain may go back to a data point, takes Langevin steps, and is offered a jump.

    Each cluster tunes its own step, since a wide mode's would never be accepted in a narrow one.
    """

    def __init__(
        self,
        energy: Network,
        points: Tensor,
        restart_prob: float,
        step_size: float | None,
        clusters: Clusters | None = None,
    ) -> None:
        self.energy, self.points, self.restart_prob = energy, points, restart_prob
        self.clusters = clusters
        rows = points.reshape(len(points), -1)
        spread = rows.std(0, correction=0)
        self.centre, self.spread = rows.mean(0), spread.where(spread > 0, 1.0)
        self.is_tuned = step_size is None
        self.unit = self.spread if self.is_tuned else torch.ones_like(spread)
        if clusters and self.is_tuned:
            self.unit = self.unit * clusters.proportions.to(rows)
        first = rows.shape[1] ** -0.25 if step_size is None else math.sqrt(2 * step_size)
        #: Of the leapfrog step in each cluster.
        self.log_epsilons = rows.new_full((len(clusters) if clusters else 1,), math.log(first))

    @property
    def step_size(self) -> float:
        return math.exp(2 * float(self.log_epsilons.mean())) / 2

    def draw(self, data: Tensor, num_steps: int) -> tuple[Tensor, float, float]:
        """A sample for each row of ``data``, and the acceptance rates of steps and jumps."""
        chosen = torch.randperm(len(self.points), device=data.device)[: len(data)]
        starts = self.points[chosen]
        restarts = torch.rand(len(starts), device=data.device) < self.restart_prob
        starts[restarts] = data[: len(starts)][restarts]
        rows, jumped = starts.reshape(len(starts), -1), 0.0
        with evaluating(self.energy):
            rows, acceptance = self._step(rows, num_steps)
            # Last, as a chain just back at the data would flee a mode that is not yet well fitted.
            if self.clusters:
                rows, jumped = self._jump(rows, self.clusters)
        self.points[chosen] = samples = rows.reshape(starts.shape).to(starts)
        return samples, acceptance, jumped

    def distance(self, samples: Tensor) -> float:
        """The furthest sample's distance from the data, in the data's standard deviations."""
        return float(((samples.reshape(len(samples), -1) - self.centre) / self.spread).abs().max())

    def _step(self, rows: Tensor, num_steps: int) -> tuple[Tensor, float]:
        """Take MALA steps from each row, and return the rows and the acceptance rate.

        Each chain draws a step near its cluster's, so a move to another cluster needs a test.
        """
        labels = self._labels(rows)
        varies = self.is_tuned and len(self.log_epsilons) > 1
        noise = torch.randn_like(rows[:, 0]) * varies
        log_epsilons = self.log_epsilons[labels] + _JITTER * noise
        units = log_epsilons.exp()[:, None] * self.unit
        evaluate = partial(_evaluate, self.energy, self.points.shape[1:], rows, units)
        mala = MALA(
            lambda position: State(*_WholeBatch.apply(position, evaluate)),
            Diagonal(torch.ones_like(rows[0])),
            StepSize.fixed(1.0),  # a step tuned by a chain's own path would bias it
        )
        states, stats = step_batch(mala, evaluate(torch.zeros_like(rows)), num_steps)
        moved, acceptances = states.values, (stats.acceptance / num_steps).to(rows)
        if varies:
            noise_back = (log_epsilons - self.log_epsilons[self._labels(moved)]) / _JITTER
            moved = _tested(moved, rows, (noise.square() - noise_back.square()) / 2)[0]
        if self.is_tuned:
            self._tune(labels, acceptances)
        return moved, float(acceptances.mean())

    def _labels(self, rows: Tensor) -> Tensor:
        return self.clusters.nearest(rows) if self.clusters else rows.new_zeros(len(rows)).long()

    def _tune(self, labels: Tensor, acceptances: Tensor) -> None:
        """Adapt each cluster's step size. The gain never falls, because the energy moves on."""
        size = len(self.log_epsilons)
        errors = labels.bincount(acceptances - _TARGET_ACCEPTANCE, size)
        self.log_epsilons += errors / (labels.bincount(minlength=size) + _DAMPING)
        self.log_epsilons.clamp_(max=math.log(_LONGEST_STEP))

    @torch.no_grad()
    def _jump(self, rows: Tensor, clusters: Clusters) -> tuple[Tensor, float]:
        """Offer each chain an independent draw from the clusters, with a Metropolis test.

        Langevin steps do not cross between far modes, so alone they cannot weigh them.
        """
        proposed = clusters.draw(len(rows)).to(rows)
        both = torch.cat([proposed, rows])
        found = energies(self.energy, both.reshape(-1, *self.points.shape[1:]))
        there, here = (-found - clusters.mixture.log_prob(both.double())).chunk(2)
        return _tested(proposed, rows, there - here)


def _tested(proposed: Tensor, rows: Tensor, log_ratios: Tensor) -> tuple[Tensor, float]:
    acceptance = acceptance_of(log_ratios)
    is_kept = torch.rand_like(acceptance) < acceptance
    return torch.where(is_kept[:, None], proposed, rows), float(acceptance.mean())


def _evaluate(
    energy: Network, shape: torch.Size, starts: Tensor, units: Tensor, rows: Tensor
) -> State:
    """Evaluate the energy at ``rows``, which are offsets from the starts in each chain's units."""
    with torch.enable_grad():
        variable = rows.detach().requires_grad_()
        points = starts + units * variable
        found = -energies(energy, points.reshape(-1, *shape))
        gradient = None
        if found.requires_grad:
            (gradient,) = torch.autograd.grad(found.sum(), variable, allow_unused=True)
    if gradient is None:
        raise ValueError(
            "The energy has no gradient with respect to its input, as when that passes through "
            "NumPy, detach() or item(). Langevin steps need one."
        )
    found = found.detach().double()
    log_density = found.where((found + gradient.sum(1)).isfinite(), -math.inf)
    return State(rows, log_density, gradient, points.detach(), torch.zeros_like(found))


class _WholeBatch(torch.autograd.Function):
    """A call that gets all the rows of a ``vmap`` at once, so that it need not suit ``vmap``."""

    @staticmethod
    def forward(position: Tensor, function: Any) -> tuple[Tensor, ...]:
        return tuple(part[0] for part in function(position[None]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Save nothing, since nothing is differentiated through it."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, position: Tensor, function: Any) -> tuple[Any, int]:
        return tuple(function(position.movedim(in_dims[0], 0))), 0
