"""Independent proposals from given distributions, and from the prior."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..target import Layout, Sites, distribution_log_density, isolated, listed
from ..target.constraints.supports import has_discrete_support
from .base import Scope
from .custom import SiteFunctions, SiteProposal


class Independent(SiteProposal):
    """Draw from a fixed distribution, wherever the chain is.

    Args:
        distribution: A dict with a torch distribution for each site, or one distribution: of the
            only site, or of all sites flattened in the sorted order of their names. It is expanded
            to fit.
        unconstrained: Whether it is on the unconstrained scale rather than the sites' own.
    """

    independent = True

    def __init__(
        self, distribution: Distribution | Mapping[str, Distribution], unconstrained: bool = False
    ) -> None:
        parts = distribution.values() if isinstance(distribution, Mapping) else [distribution]
        if not all(isinstance(part, Distribution) for part in parts):
            raise ValueError(
                f"Independent takes a torch distribution or a dict of them, not {distribution!r}."
            )
        self.distribution, self.unconstrained = distribution, unconstrained

    def _functions(self, scope: Scope) -> SiteFunctions:
        target, given = scope.compiled.target, self.distribution
        whole = target.unconstrained if self.unconstrained else target.constrained
        layout = Layout({n: whole.shapes[n] for n in scope.sites}, whole.dtypes, whole.device)
        if isinstance(given, Mapping):
            if set(given) != set(scope.sites):
                raise ValueError(
                    f"Independent has distributions for {listed(given)}. Give one for each of "
                    f"{listed(scope.sites)}, or assign proposals to sites with Blocks."
                )
            parts = [
                _SiteDistribution(given[name], {name: layout.shapes[name]}, layout, target.discrete)
                for name in given
            ]
        else:
            parts = [_SiteDistribution(given, layout.shapes, layout, target.discrete)]
        return (
            lambda current: {name: x for part in parts for name, x in part.sample().items()},
            lambda proposed, current: sum(part.log_prob(proposed) for part in parts),
        )


class _SiteDistribution:
    """One distribution over one site, or over several flattened."""

    def __init__(
        self,
        fn: Distribution,
        shapes: Mapping[str, torch.Size],
        whole: Layout,
        discrete: Collection[str],
    ) -> None:
        self.layout = Layout(shapes, whole.dtypes, whole.device)
        self.shape = next(iter(shapes.values()))
        own = fn.batch_shape + fn.event_shape
        if len(shapes) > 1 or own == (self.layout.size,):
            self.shape = torch.Size([self.layout.size])
        batch_shape = self.shape[: len(self.shape) - len(fn.event_shape)]
        padded = (1,) * (len(batch_shape) - len(fn.batch_shape)) + tuple(fn.batch_shape)
        fits = len(padded) == len(batch_shape) and batch_shape + fn.event_shape == self.shape
        if not fits or any(n not in (1, m) for n, m in zip(padded, batch_shape, strict=True)):
            raise ValueError(
                f"The proposal for {listed(shapes)} has shape {tuple(own)}. "
                f"Give it shape {tuple(self.shape)}."
            )
        is_discrete = has_discrete_support(fn)
        if unlike := [name for name in shapes if (name in discrete) != is_discrete]:
            kinds = ("discrete", "continuous") if is_discrete else ("continuous", "discrete")
            raise ValueError(
                f"The proposal for {listed(unlike)} is {kinds[0]}. Give a {kinds[1]} one."
            )
        with isolated():
            self.fn = fn if fn.batch_shape == batch_shape else fn.expand(batch_shape)
            self.dtype = self.fn.sample().dtype

    def sample(self) -> Sites:
        return self.layout.unpack(self.fn.sample().reshape(-1))

    def log_prob(self, sites: Sites) -> Tensor:
        value = self.layout.pack(sites).reshape(self.shape).to(self.dtype)
        return distribution_log_density(self.fn, value)


class Prior(SiteProposal):
    """Draw from the model's prior. In a block, each site is drawn given its parents' values."""

    independent = True

    def _functions(self, scope: Scope) -> SiteFunctions:
        target = scope.compiled.target
        held = [name for name in target.constrained.shapes if name not in scope.sites]

        def sample(current: Sites) -> Sites:
            return target.constrained.unpack(target.sample_prior({n: current[n] for n in held}))

        def log_prob(proposed: Sites, current: Sites) -> Tensor:
            return target.log_prior(target.constrained.pack(proposed), held)

        return sample, log_prob
