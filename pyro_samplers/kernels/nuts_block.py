"""Pyro's NUTS as one block of ``Gibbs``, under the shared warm-up's metric and step size."""

from __future__ import annotations

from typing import NamedTuple

import torch
from pyro.infer import NUTS
from torch import Tensor

from ..compiler import NotCompilable
from ..geometry import Fit, Metric, as_torch, identity_like
from ..target import isolated
from ..transitions import Density, State, Stats, StepSize, scalar
from ..transitions.state import ONE
from .base import Kernel
from .plan import Plan


class NutsBlock(Kernel):
    needs_gradient = True

    def __init__(self, nuts: NUTS) -> None:
        super().__init__(nuts.model, None if nuts.model else nuts.potential_fn)
        self.target_accept_prob = nuts._adapter.target_accept_prob
        self.max_tree_depth = nuts._max_tree_depth

    def transition(self, plan: Plan) -> NutsStep:
        if plan.problem.native:
            raise NotCompilable("a block runs Pyro's NUTS")
        epsilon = StepSize.seeking(0.5, self.target_accept_prob)
        return NutsStep(plan.density, identity_like(plan.example), epsilon, self.max_tree_depth)


class NutsStep(NamedTuple):
    """Each step has a new NUTS object, since one caches densities that other blocks outdate."""

    density: Density
    metric: Metric
    epsilon: StepSize
    max_tree_depth: int

    def step(self, state: State) -> tuple[NutsStep, State, Stats]:
        evaluations = 1

        def at(z: Tensor) -> State:
            return self.density(state.position + self.metric.colour(z.detach()))

        def potential(params: dict[str, Tensor]) -> Tensor:
            nonlocal evaluations
            z, evaluations = params["z"], evaluations + 1
            point = at(z)
            return -point.log_density - self.metric.whiten_gradient(point.gradient) @ (
                z - z.detach()
            )

        nuts = NUTS(
            potential_fn=potential,
            step_size=self.epsilon.value.item(),
            adapt_step_size=False,
            adapt_mass_matrix=False,
            max_tree_depth=self.max_tree_depth,
        )
        nuts.initial_params = {"z": torch.zeros_like(state.position)}
        with isolated(), torch.enable_grad():
            nuts.setup(0)
            moved = at(nuts.sample(nuts.initial_params)["z"])
        acceptance = scalar(float(nuts.logging()["acc. prob"]))
        divergences = scalar(len(nuts.diagnostics()["divergences"]))
        stats = Stats(ONE, acceptance, scalar(evaluations), divergences)
        return self._replace(epsilon=self.epsilon.updated(acceptance)), moved, stats

    def fitted(self, fit: Fit) -> NutsStep:
        return self._replace(metric=as_torch(fit.metric, self.metric[0].device))
