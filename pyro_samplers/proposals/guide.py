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

from ..target import Sites, distribution_log_density, isolated, listed
from .base import Scope
from .custom import SiteFunctions, SiteProposal


class Guide(SiteProposal):
    """Draw from a guide, called with the model's arguments. Its parameters stay as they are.

    It may be hand-written, a messenger guide, ``AutoNormal``, any ``AutoContinuous``
    (``AutoMultivariateNormal`` and invertible flows among them), or an ``AutoGuideList`` of those.
    """

    independent = True

    def __init__(self, guide: Callable[..., Any]) -> None:
        if not callable(guide):
            raise ValueError(f"Guide takes a Pyro guide, not {guide!r}.")
        self.guide = guide

    @property
    def _label(self) -> str:
        return "The guide"

    def _functions(self, scope: Scope) -> SiteFunctions:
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
            # A messenger guide runs the model, and so shows its data too.
            sites = {name: site for name, site in run({}).items() if not site["is_observed"]}
        values = {name: site["value"] for name, site in sites.items()}
        drawn = [name for name, site in sites.items() if not isinstance(site["fn"], Delta)]
        _check(scope.sites, values, drawn, self.guide)

        def sample(current: Sites) -> Sites:
            return {name: site["value"] for name, site in run({}).items() if name in scope.sites}

        def log_prob(proposed: Sites, current: Sites) -> Any:
            own = {name: proposed[name].to(values[name].dtype) for name in scope.sites}
            known = own | _auxiliaries(self.guide, own)
            try:
                scored = run({name: known[name] for name in drawn})
                return sum(_log_density(scored[name]) for name in sites)
            except (KeyError, NotImplementedError) as error:
                raise ValueError(
                    f"The guide cannot give the density of a value that it did not draw: {error}. "
                    "If it is a flow, use transforms that have an inverse."
                ) from error

        return sample, log_prob


def _log_density(site: Mapping[str, Any]) -> Tensor:
    if isinstance(site["fn"], Delta):  # the Jacobian of a site computed from the others
        return site["fn"].log_density.sum()
    return distribution_log_density(site["fn"], site["value"])


def _auxiliaries(guide: Any, values: Mapping[str, Tensor]) -> Sites:
    """Find the auxiliary values that an autoguide must have drawn to give these sites."""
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
            "unknown. Use one that samples only those, or AutoNormal or AutoMultivariateNormal "
            "for them."
        )
    if points := [name for name in wanted if name not in sampled]:
        raise ValueError(
            f"The guide gives {listed(points)} a point mass, which has no density. "
            "Use a guide with a spread, such as AutoNormal."
        )


def _transformed_sites(guide: Any) -> list[str]:
    """List the sites that an autoguide computes from its auxiliary draws."""
    if isinstance(guide, AutoGuideList):
        return [name for part in guide for name in _transformed_sites(part)]
    is_point = isinstance(guide, AutoLaplaceApproximation)  # until laplace_approximation()
    if is_point or not isinstance(guide, AutoNormal | AutoContinuous):
        return []
    return [name for name, _ in guide.prototype_trace.iter_stochastic_nodes()]
