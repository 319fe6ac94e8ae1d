"""Proposals written as functions of dicts of sites."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compiler import NotCompilable
from ..target import as_tensor, isolated, listed
from ..transitions import ForeignMove, Transition
from .base import BaseProposal, Scope
from .lkj import exact_lkj_draws
from .randomness import draws_only_from_torch

Sites = dict[str, Tensor]


class Proposal(BaseProposal):
    """The base of your own proposals. Define ``sample`` and ``log_prob``::

        class Multiplicative(Proposal):
            def sample(self, current):
                return {"rate": dist.LogNormal(current["rate"].log(), 0.5).sample()}

            def log_prob(self, proposed, current):
                return dist.LogNormal(current["rate"].log(), 0.5).log_prob(proposed["rate"])

    Both see every latent site. They must be pure: no state that changes from call to call.

    Attributes:
        unconstrained: Set it to work on the unconstrained scale. By default values are on the
            sites' own scale, the Jacobian is supplied, and a value outside a support is rejected.
        symmetric: Set it if q(a | b) = q(b | a), and leave out ``log_prob``.
        independent: Set it if the draw ignores the sites that it moves, to use it in ``SIR``.
    """

    unconstrained = False
    symmetric = False

    @property
    def _label(self) -> str:
        """What errors call it."""
        return type(self).__name__

    @abstractmethod
    def sample(self, current: Sites) -> Mapping[str, Tensor]:
        """Draw a new value for each site that this proposal moves."""

    def log_prob(self, proposed: Sites, current: Sites) -> Tensor:
        """log q(proposed | current). Its elements are summed."""
        raise ValueError(
            f"{type(self).__name__} has no log_prob(proposed, current). Define it, or set "
            "symmetric = True if moving there is exactly as likely as moving back."
        )

    def transition(self, scope: Scope) -> Transition:
        log_prob = None if self.symmetric else self.log_prob
        name = self._label
        transition = site_transition(
            scope, name, self.sample, log_prob, self.unconstrained, self.independent
        )
        if scope.problem.native and not self._draws_only_from_torch(scope):
            raise NotCompilable(f"{name} draws random numbers that are not torch's")
        return transition

    def _draws_only_from_torch(self, scope: Scope) -> bool:
        """Two recordings of a coin tossed in Python may well agree, and freeze its outcome."""
        target, position = scope.problem.target, scope.problem.examples[0]
        layout = target.unconstrained if self.unconstrained else target.constrained
        point = position if self.unconstrained else scope.problem.density(position).values
        with isolated():
            return draws_only_from_torch(
                lambda: self.sample(target.as_given(layout.unpack(point.clone())))
            )


@dataclass(frozen=True)
class IndependentDensity:
    """Marks a proposal that can never reach a point where this is minus infinity."""

    function: Callable[[Tensor, Tensor], Tensor]
    sites: tuple[str, ...]

    def __call__(self, proposed: Tensor, current: Tensor) -> Tensor:
        return self.function(proposed, current)


def site_transition(
    scope: Scope,
    name: str,
    sample: Callable[[Sites], Mapping[str, Tensor]],
    log_prob: Callable[[Sites, Sites], Any] | None,
    unconstrained: bool = False,
    independent: bool = True,
) -> Transition:
    """Make a transition of two functions of sites. Errors call the proposal ``name``."""
    problem, target = scope.problem, scope.problem.target
    layout = target.unconstrained if unconstrained else target.constrained

    def sites_of(point: Tensor) -> Sites:
        # The functions may write to what they are given, and an impossible point holds NaN.
        return target.as_given(
            layout.unpack(point.nan_to_num() if target.discrete else point.clone())
        )

    def draw(point: Tensor) -> Tensor:
        with isolated(), exact_lkj_draws():
            drawn = _checked(sample(sites_of(point)), scope.sites, layout.shapes, name)
        proposed = layout.pack(layout.unpack(point) | drawn).detach()
        return proposed if unconstrained else target.unconstrain(proposed).detach()

    def log_density(proposed: Tensor, current: Tensor) -> Tensor:
        assert log_prob is not None
        with isolated():
            terms = log_prob(sites_of(proposed), sites_of(current))
        return torch.as_tensor(terms).detach().sum(dtype=torch.float64)

    first, second = (
        x if unconstrained else problem.density(x).values.nan_to_num() for x in problem.examples
    )
    prepared_draw, density = problem.prepare(draw, (first,), (second,)), None
    if log_prob is not None:
        density = problem.prepare(log_density, (first, second), (second, first))
        density = IndependentDensity(density, scope.sites) if independent else density
    return scope.rule(ForeignMove(prepared_draw, density, own_scale=not unconstrained))


def _checked(drawn: Any, sites: tuple[str, ...], shapes: Mapping[str, Any], name: str) -> Sites:
    if not isinstance(drawn, Mapping):
        raise ValueError(f"{name}.sample must return a dict of sites, not {type(drawn).__name__}.")
    if unknown := [site for site in drawn if site not in shapes]:
        raise ValueError(f"{name} proposes {listed(unknown)}. The latents are {listed(shapes)}.")
    if missing := [site for site in sites if site not in drawn]:
        raise ValueError(
            f"{name} does not propose {listed(missing)}, which would never move. "
            "Propose it too, or assign proposals to sites with Blocks."
        )
    tensors = {site: as_tensor(value) for site, value in drawn.items()}
    for site, value in tensors.items():
        if value.shape != shapes[site]:
            raise ValueError(
                f"{name} proposes shape {tuple(value.shape)} for site {site!r}. "
                f"Give it shape {tuple(shapes[site])}."
            )
    return tensors
