"""A Pyro guide as an independent proposal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.infer.autoguide import AutoContinuous, AutoGuideList, AutoLaplaceApproximation, AutoNormal
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from ..target import distribution_log_density, isolated, listed
from ..transitions import Transition
from .base import BaseProposal, Scope
from .custom import Sites, site_transition


class Guide(BaseProposal):
    """Draw from a guide, called with the model's arguments. Its parameters stay as they are.

    It may be hand-written, ``AutoNormal``, any ``AutoContinuous`` (``AutoMultivariateNormal`` and
    the flows among them), or an ``AutoGuideList`` of those.
    """

    independent = True

    def __init__(self, guide: Callable[..., Any]) -> None:
        if not callable(guide):
            raise ValueError(f"Guide takes a Pyro guide, not {guide!r}.")
        self.guide = guide

    def transition(self, scope: Scope) -> Transition:
        def run(given: Sites) -> dict[str, Any]:
            with torch.no_grad():
                guide = poutine.condition(self.guide, data=given)
                nodes = poutine.trace(guide).get_trace(*scope.args, **scope.kwargs).nodes
            return {
                name: site
                for name, site in nodes.items()
                if site["type"] == "sample" and not site_is_subsample(site)
            }

        with isolated():
            sites = run({})
        values = {name: site["value"] for name, site in sites.items()}
        drawn = [name for name, site in sites.items() if not isinstance(site["fn"], Delta)]
        _check(scope.sites, values, drawn, self.guide)

        def sample(current: Sites) -> Sites:
            return {name: site["value"] for name, site in run({}).items() if name in scope.sites}

        def log_prob(proposed: Sites, current: Sites) -> Any:
            own = {name: proposed[name].to(values[name].dtype) for name in scope.sites}
            known = own | _auxiliaries(self.guide, own)
            return sum(
                site["fn"].log_density.sum()  # the Jacobian of a site computed from the others
                if isinstance(site["fn"], Delta)
                else distribution_log_density(site["fn"], site["value"])
                for site in run({name: known[name] for name in drawn}).values()
            )

        return site_transition(scope, "The guide", sample, log_prob)


def _auxiliaries(guide: Any, values: Mapping[str, Tensor]) -> Sites:
    """What an autoguide must have drawn to give these values."""
    if isinstance(guide, AutoGuideList):
        return {name: x for part in guide for name, x in _auxiliaries(part, values).items()}
    if not isinstance(guide, AutoNormal | AutoContinuous):
        return {}
    free = {
        name: biject_to(site["fn"].support).inv(values[name])
        for name, site in guide.prototype_trace.iter_stochastic_nodes()
    }
    if isinstance(guide, AutoNormal):
        return {f"{name}_unconstrained": value for name, value in free.items()}
    return {f"_{guide._pyro_name}_latent": torch.cat([x.reshape(-1) for x in free.values()])}


def _check(wanted: tuple[str, ...], values: Sites, drawn: list[str], guide: Any) -> None:
    if missing := [name for name in wanted if name not in values]:
        raise ValueError(
            f"The guide does not sample {listed(missing)}. "
            "Add it to the guide, or assign proposals to sites with Blocks."
        )
    auxiliaries, transformed = _auxiliaries(guide, values), _transformed_sites(guide)
    sampled = [name for name in drawn if name not in auxiliaries] + transformed
    if extra := [name for name in sampled if name not in wanted]:
        raise ValueError(
            f"The guide also samples {listed(extra)}, so its density for {listed(wanted)} is "
            "unknown. Use a guide that samples only those."
        )
    if points := [name for name in wanted if name not in sampled]:
        raise ValueError(
            f"The guide gives {listed(points)} a point mass, which has no density. "
            "Use a guide with a spread, such as AutoNormal."
        )


def _transformed_sites(guide: Any) -> list[str]:
    """Those that an autoguide computes from its auxiliary draws."""
    if isinstance(guide, AutoGuideList):
        return [name for part in guide for name in _transformed_sites(part)]
    is_point = isinstance(guide, AutoLaplaceApproximation)  # until laplace_approximation()
    if is_point or not isinstance(guide, AutoNormal | AutoContinuous):
        return []
    return [name for name, _ in guide.prototype_trace.iter_stochastic_nodes()]
