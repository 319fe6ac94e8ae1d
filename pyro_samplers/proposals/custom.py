"""Proposals written as functions of dicts of sites."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compiler import NotCompilable
from ..target import ModelTarget, Sites, as_tensor, isolated, listed
from ..target.prior import PriorTarget
from ..target.setup.generators import draws_only_from_torch
from ..transitions import CustomMove, Transition
from ..transitions.independent import CustomProposal, IndependentMove, IndependentProposal
from .base import BaseProposal, Scope
from .lkj import exact_lkj_draws

#: ``sample(current)``, and ``log_prob(proposed, current)`` unless the proposal is symmetric.
SiteFunctions = tuple[Callable[[Sites], Mapping[str, Tensor]], Callable[[Sites, Sites], Any] | None]


class SiteProposal(BaseProposal):
    """A proposal that is defined by two functions of dicts of sites."""

    unconstrained = False

    @property
    def _label(self) -> str:
        """The name that errors give it."""
        return type(self).__name__

    @abstractmethod
    def _functions(self, scope: Scope) -> SiteFunctions: ...

    def transition(self, scope: Scope) -> Transition:
        draw, log_q = self._flattened(scope)
        if log_q is None or not self.independent:
            return scope.rule(CustomMove(draw, log_q, not self.unconstrained))
        own = CustomProposal(scope.block, scope.sites, draw, log_q, not self.unconstrained)
        return scope.rule(IndependentMove(own))

    def as_distribution(self, scope: Scope) -> IndependentProposal:
        draw, log_q = self._flattened(scope)
        if log_q is None:
            return super().as_distribution(scope)
        compiled, is_constrained, log_jacobian = scope.compiled, not self.unconstrained, None
        is_block = len(scope.sites) < len(compiled.target.unconstrained.shapes)
        if is_constrained and is_block and isinstance(compiled.target, ModelTarget):
            of_block = partial(PriorTarget(compiled.target).log_jacobian, scope.sites)
            log_jacobian = compiled.prepare(of_block, *[(x,) for x in compiled.examples])
        return CustomProposal(scope.block, scope.sites, draw, log_q, is_constrained, log_jacobian)

    def _flattened(self, scope: Scope) -> tuple[Any, Any]:
        """The two functions as functions of flat points, on the run's back end."""
        compiled, target = scope.compiled, scope.compiled.target
        (sample, log_prob), unconstrained = self._functions(scope), self.unconstrained
        layout = target.unconstrained if unconstrained else target.constrained

        def sites_of(point: Tensor) -> Sites:
            # The functions may write to what they are given, and an impossible point holds NaN.
            return target.as_given(
                layout.unpack(point.nan_to_num() if target.discrete else point.clone())
            )

        def draw(point: Tensor) -> Tensor:
            with isolated(), exact_lkj_draws():
                drawn = _checked(sample(sites_of(point)), scope.sites, layout.shapes, self._label)
            proposed = layout.pack(layout.unpack(point) | drawn).detach()
            return proposed if unconstrained else target.unconstrain(proposed).detach()

        def log_density(proposed: Tensor, current: Tensor) -> Tensor:
            assert log_prob is not None
            with isolated():
                terms = log_prob(sites_of(proposed), sites_of(current))
            return torch.as_tensor(terms).detach().sum(dtype=torch.float64)

        first, second = (
            x if unconstrained else compiled.density(x).values.nan_to_num()
            for x in compiled.examples
        )
        prepared_draw, density = compiled.prepare(draw, (first,), (second,)), None
        if log_prob is not None:
            density = compiled.prepare(log_density, (first, second), (second, first))
        return prepared_draw, density


class Proposal(SiteProposal):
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

    symmetric = False

    @abstractmethod
    def sample(self, current: Sites) -> Mapping[str, Tensor]:
        """Draw a new value for each site that this proposal moves."""

    def log_prob(self, proposed: Sites, current: Sites) -> Tensor:
        """Evaluate log q(proposed | current). Its elements are summed."""
        raise ValueError(
            f"{type(self).__name__} has no log_prob(proposed, current). Define it, or set "
            "symmetric = True if moving there is exactly as likely as moving back."
        )

    def _functions(self, scope: Scope) -> SiteFunctions:
        return self.sample, None if self.symmetric else self.log_prob

    def _flattened(self, scope: Scope) -> tuple[Any, Any]:
        functions = super()._flattened(scope)
        if scope.compiled.native and not self._draws_only_from_torch(scope):
            raise NotCompilable(f"{self._label} draws random numbers that are not torch's")
        return functions

    def _draws_only_from_torch(self, scope: Scope) -> bool:
        target, position = scope.compiled.target, scope.compiled.examples[0]
        layout = target.unconstrained if self.unconstrained else target.constrained
        point = position if self.unconstrained else scope.compiled.density(position).values
        with isolated():
            return draws_only_from_torch(
                lambda: self.sample(target.as_given(layout.unpack(point.clone())))
            )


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
