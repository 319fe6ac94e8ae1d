"""The No-U-Turn sampler, with the arguments of Pyro's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pyro.infer
from pyro.infer.autoguide.initialization import init_to_uniform

from .. import options
from ..geometry import identity_like
from ..transitions import NoUTurn, scalar
from .hamiltonian import FullMass, Hamiltonian
from .plan import Plan

_MOST_SPLITS = 32


class NUTS(Hamiltonian):
    """The No-U-Turn sampler (Hoffman and Gelman, arXiv:1111.4246), with Pyro's arguments.

    Each transition doubles a leapfrog trajectory until it turns back, and draws one of its points
    with probability proportional to exp(-energy). It is ``NoUTurn``, in ``transitions/nuts.py``.
    ``Kernel`` describes the other arguments.

    Args:
        step_size: The leapfrog step ε. It is only a first guess, unless ``adapt_step_size`` is off.
        adapt_step_size: Whether warm-up tunes ε.
        adapt_mass_matrix: Whether warm-up fits the mass matrix, which is otherwise the identity.
        full_mass: Whether the mass matrix has correlations: all of them up to 128 dimensions, and
            the strongest beyond. Unlike Pyro's, it has by default. A list of blocks counts as True.
        use_multinomial_sampling: If False, the point is drawn by slice sampling, as in the paper.
        max_plate_nesting: Has no effect, since set-up finds it.
        jit_compile: Has no effect, nor have ``jit_options`` and ``ignore_jit_warnings``, since
            ``backend`` decides on compiling.
        target_accept_prob: What the step size aims at. Raise it if transitions diverge. The
            default is near the rate that dual averaging reaches when it aims at 0.8.
        max_tree_depth: The most doublings, so a trajectory has under 2^max_tree_depth steps.

    Attributes:
        step_size: After a run, the last chain's ε.
        inverse_mass_matrix: After a run, the last chain's, as Pyro lays it out.
    """

    interweaves = adds_moves = True
    _tolerated_divergences = 0.001

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[..., Any] | None = None,
        step_size: float | None = 1,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        full_mass: FullMass = None,
        use_multinomial_sampling: bool = True,
        transforms: Mapping[str, Any] | None = None,
        max_plate_nesting: int | None = None,
        jit_compile: bool = False,
        jit_options: Mapping[str, Any] | None = None,
        ignore_jit_warnings: bool = False,
        target_accept_prob: float = 0.9,
        max_tree_depth: int = 10,
        init_strategy: Callable[..., Any] = init_to_uniform,
        **common: Any,
    ) -> None:
        super().__init__(
            model, potential_fn, init_strategy=init_strategy, transforms=transforms, **common
        )
        self.step_size = options.positive("step_size", 1 if step_size is None else step_size)
        self.adapt_step_size = bool(adapt_step_size)
        self.adapt_mass_matrix = bool(adapt_mass_matrix)
        self._set_full_mass(full_mass)
        self.use_multinomial_sampling = bool(use_multinomial_sampling)
        self.target_accept_prob = options.probability("target_accept_prob", target_accept_prob)
        self.max_tree_depth = options.count("max_tree_depth", max_tree_depth)

    def transition(self, plan: Plan) -> NoUTurn:
        return NoUTurn(
            plan.density,
            identity_like(plan.example),
            self._first_step(self.given_step_size),
            self.max_tree_depth,
            is_multinomial=self.use_multinomial_sampling,
            learns_metric=self.adapt_mass_matrix,
            is_diagonal=not self.full_mass,
            max_splits=scalar(_MOST_SPLITS if self.adapt_step_size else 1),
        )

    def step_size_of(self, transition: NoUTurn) -> float:
        return transition.epsilon.value.item()


def from_pyro(nuts: pyro.infer.NUTS) -> NUTS:
    """Our NUTS with the settings of Pyro's, but for ``full_mass``, which is off by default."""
    return NUTS(
        nuts.model,
        None if nuts.model else nuts.potential_fn,
        nuts.step_size,
        nuts._adapter.adapt_step_size,
        nuts._adapter.adapt_mass_matrix,
        use_multinomial_sampling=nuts.use_multinomial_sampling,
        target_accept_prob=nuts._adapter.target_accept_prob,
        max_tree_depth=nuts._max_tree_depth,
    )
