"""Langevin dynamics with a Metropolis test."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .. import options
from ..geometry import identity_like
from ..transitions import MALA, GeneralisedHMC, scalar
from ..transitions.ghmc import MAX_STEPS
from .hamiltonian import FullMass, Hamiltonian
from .plan import Plan


class Langevin(Hamiltonian):
    """Generalised HMC with a Metropolis test: the first kernel to try if there is a gradient.

    By default each test follows several leapfrog steps, and part of the momentum carries on to the
    next (Horowitz, Phys. Lett. B 268, 1991). The transition is ``GeneralisedHMC``, in
    ``transitions/ghmc.py``.

    With ``num_steps=1`` it is MALA (Roberts and Tweedie, Bernoulli 2, 1996), which draws x' from
    q(x' | x) = N(x + h Σ ∇log p(x), 2h Σ) and accepts it with probability
    min(1, p(x') q(x | x') / (p(x) q(x' | x))). That transition is ``MALA``, in
    ``transitions/mala.py``. ``Kernel`` describes the other arguments.

    Args:
        step_size: h, which is ε²/2 for the leapfrog step ε that NUTS calls ``step_size``. It is
            only a first guess, unless ``adapt_step_size`` is off.
        num_steps: Steps for each test. With "auto", enough to cross the posterior, up to 1024.
        adapt_step_size: Whether warm-up tunes h.
        adapt_mass_matrix: Whether warm-up fits Σ, which is otherwise the identity.
        target_accept_prob: What the step size aims at. Raise it if transitions diverge.
        full_mass: If False, Σ is diagonal. By default it has correlations, as for ``NUTS``.
        max_tree_depth: With ``num_steps="auto"``, a test follows under 2^max_tree_depth steps.
        trajectory_length: The steps times ε, about which each trajectory varies. By default
            warm-up learns it. ``num_steps`` is then the most steps.

    Attributes:
        step_size: After a run, the last chain's h.
        inverse_mass_matrix: After a run, the last chain's Σ, as Pyro lays it out.
    """

    _tolerated_divergences = 0.005

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[..., Any] | None = None,
        *,
        step_size: float | None = None,
        num_steps: int | str | None = "auto",
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        target_accept_prob: float | None = None,
        full_mass: FullMass = None,
        max_tree_depth: int | None = None,
        trajectory_length: float | None = None,
        **common: Any,
    ) -> None:
        super().__init__(model, potential_fn, **common)
        self.step_size = None if step_size is None else options.positive("step_size", step_size)
        self.num_steps = options.count_or_auto(
            "num_steps", "auto" if num_steps is None else num_steps
        )
        self._set_full_mass(full_mass)
        self.max_tree_depth = self.trajectory_length = None
        if max_tree_depth is not None:
            self.max_tree_depth = options.count("max_tree_depth", max_tree_depth)
        if trajectory_length is not None:
            self.trajectory_length = options.positive("trajectory_length", trajectory_length)
        self.interweaves = self.adds_moves = self.num_steps is None
        self.adapt_step_size, self.adapt_mass_matrix = adapt_step_size, adapt_mass_matrix
        if target_accept_prob is None:
            target_accept_prob = 0.6 if self.num_steps == 1 else 0.85
        self.target_accept_prob = options.probability("target_accept_prob", target_accept_prob)

    def transition(self, plan: Plan) -> GeneralisedHMC | MALA:
        size, given = len(plan.example), self.given_step_size
        step = self._first_step(math.sqrt(2 * given) if given else size**-0.25 / 2)
        metric, learns_metric = identity_like(plan.example), bool(self.adapt_mass_matrix)
        if self.num_steps == 1:
            return MALA(plan.density, metric, step, learns_metric, is_diagonal=not self.full_mass)
        most = 2 ** min(self.max_tree_depth, 30) - 1 if self.max_tree_depth else MAX_STEPS
        length = self.trajectory_length or (None if self.num_steps else 1.0)
        transition = GeneralisedHMC(
            plan.density,
            metric,
            step,
            momentum=torch.zeros_like(plan.example),
            max_steps=scalar(self.num_steps or most),
            learns_metric=learns_metric,
            learns_length=not (self.num_steps or self.trajectory_length),
            is_diagonal=not self.full_mass,
        )
        return transition._replace(length=scalar(length)) if length else transition

    def step_size_of(self, transition: GeneralisedHMC | MALA) -> float:
        return transition.epsilon.value.item() ** 2 / 2
