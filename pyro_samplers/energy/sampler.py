"""Draws from an energy that keeps changing: a buffer of MALA chains, moved in batches."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..geometry import Diagonal
from ..transitions import KineticLangevin, State, StepSize, scalar, step_batch
from ..transitions.state import ONE, acceptance_of
from .networks import Network, energies, evaluating

_TARGET_ACCEPTANCE = 0.6
_LONGEST_STEP = 2.0  # in standard deviations of the data. An untrained energy is nearly flat.


class ReplayBuffer:
    """Before its Langevin steps a chain may go back to a data point, and is offered a jump."""

    def __init__(
        self,
        energy: Network,
        points: Tensor,
        restart_prob: float,
        step_size: float | None,
        jumps: Distribution | None = None,
    ) -> None:
        self.energy, self.points, self.restart_prob = energy, points, restart_prob
        self.jumps = jumps  #: an independent proposal of flat points
        rows = points.reshape(len(points), -1)
        spread = rows.std(0, correction=0)
        self.centre, self.spread = rows.mean(0), spread.where(spread > 0, 1.0)
        self.epsilon = StepSize.seeking(rows.shape[1] ** -0.25, _TARGET_ACCEPTANCE, _LONGEST_STEP)
        self.metric = Diagonal(self.spread)
        if step_size is not None:
            self.epsilon = StepSize.fixed(math.sqrt(2 * step_size))
            self.metric = Diagonal(torch.ones_like(spread))

    @property
    def step_size(self) -> float:
        return float(self.epsilon.value) ** 2 / 2

    def draw(self, data: Tensor, num_steps: int) -> tuple[Tensor, float, float]:
        """A sample for each row of ``data``, and the acceptance rates of steps and jumps."""
        chosen = torch.randperm(len(self.points), device=data.device)[: len(data)]
        starts = self.points[chosen]
        restarts = torch.rand(len(starts), device=data.device) < self.restart_prob
        starts[restarts] = data[: len(starts)][restarts]
        evaluate = partial(_evaluate, self.energy, starts.shape[1:])
        rows = starts.reshape(len(starts), -1)
        mala = KineticLangevin(
            lambda position: State(*_WholeBatch.apply(position, evaluate)),
            self.metric,
            self.epsilon.frozen(),  # a step tuned by a chain's own path would bias it
            momentum=torch.zeros_like(rows[0]),
            max_steps=ONE,
            is_mala=True,
        )
        with evaluating(self.energy):
            rows, jumped = self._jump(rows, self.jumps) if self.jumps else (rows, 0.0)
            states, stats = step_batch(mala, evaluate(rows), num_steps)
        acceptance = float(stats.acceptance.mean()) / num_steps
        # The gain never falls, because the energy moves on.
        tuner = self.epsilon.restarted(float(self.epsilon.value), reversals=1)
        self.epsilon = tuner.updated(scalar(acceptance))
        self.points[chosen] = samples = states.position.reshape(starts.shape).to(starts)
        return samples, acceptance, jumped

    def distance(self, samples: Tensor) -> float:
        """Of the furthest sample from the data, in the data's standard deviations."""
        return float(((samples.reshape(len(samples), -1) - self.centre) / self.spread).abs().max())

    @torch.no_grad()
    def _jump(self, rows: Tensor, proposal: Distribution) -> tuple[Tensor, float]:
        """Langevin steps do not cross between far modes, so alone they cannot weigh them."""
        proposed = proposal.sample((len(rows),)).to(rows)
        both = torch.cat([proposed, rows])
        found = energies(self.energy, both.reshape(-1, *self.points.shape[1:]))
        there, here = (-found - proposal.log_prob(both.double())).chunk(2)
        acceptance = acceptance_of(there - here)
        is_kept = torch.rand_like(acceptance) < acceptance
        return torch.where(is_kept[:, None], proposed, rows), float(acceptance.mean())


def _evaluate(energy: Network, shape: torch.Size, rows: Tensor) -> State:
    with torch.enable_grad():
        variable = rows.detach().requires_grad_()
        found = -energies(energy, variable.reshape(-1, *shape))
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
    return State(rows, log_density, gradient, rows, torch.zeros_like(found))


class _WholeBatch(torch.autograd.Function):
    """Hands a function all the rows of a ``vmap`` at once, so that it need not suit ``vmap``."""

    @staticmethod
    def forward(position: Tensor, function: Any) -> tuple[Tensor, ...]:
        return tuple(part[0] for part in function(position[None]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is differentiated through it."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, position: Tensor, function: Any) -> tuple[Any, int]:
        return tuple(function(position.movedim(in_dims[0], 0))), 0
