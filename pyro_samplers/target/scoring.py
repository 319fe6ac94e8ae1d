"""Adds up a model's log density at an unconstrained point, site by site."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .constraints.bijections import per_batch
from .density import Guard, guard_everything, log_terms, total, weighted
from .latent import Latent, visit
from .program import Program
from .site import Site


class Shortcuts(NamedTuple):
    """The shortcuts that are safe at one site, as long as its distribution keeps its type."""

    kind: type
    guard: Guard | None
    stand_in: Tensor | None  #: for masked data


def site_terms(site: Site, shortcuts: Shortcuts | None) -> Tensor:
    """A site's ``log_terms``, with every condition tested unless the shortcuts say otherwise."""
    if shortcuts is None or shortcuts.kind is not type(site.core):
        return log_terms(site, guard_everything)
    return log_terms(site, shortcuts.guard, shortcuts.stand_in)


class Score:
    """One run of the model at unconstrained values.

    ``terms_of`` scores each site, unless ``on_site`` is given to take them all instead.

    Attributes:
        values: The constrained value of each latent.
        densities: Each site's name and float64 log density.
        jacobians: The same for the log Jacobians that are not zero.
        terms: All that those are sums of.
    """

    def __init__(
        self,
        program: Program,
        latents: Mapping[str, Latent],
        free: Mapping[str, Tensor],
        terms_of: Callable[[Site], Tensor] | None,
        on_site: Callable[[Site], None] | None = None,
    ) -> None:
        self.values: dict[str, Tensor] = {}
        self.densities: list[tuple[str, Tensor]] = []
        self.jacobians: list[tuple[str, Tensor]] = []
        self.terms: list[Tensor] = []
        self._free, self._terms_of, self._on_site = free, terms_of, on_site
        visit(program, latents, self._add_latent, self._add_density)

    def add_terms(self, label: str, terms: Tensor) -> None:
        self._add(self.densities, label, terms)

    def _add_latent(self, latent: Latent, site: Site) -> None:
        free = self._free[site.name]
        log_jacobian = latent.constrain(site, free)
        self.values[site.name] = site.value
        self._add_density(site)
        if log_jacobian is not None:
            self._add(self.jacobians, site.name, log_jacobian)
        if latent.fills_gaps and site.msg["mask"] is not None:
            self.add_terms(site.name, _idle_entries_density(site, free, log_jacobian))

    def _add_density(self, site: Site) -> None:
        if self._on_site:
            self._on_site(site)
        elif self._terms_of and site.mask is not False:
            self.add_terms(site.name, weighted(site, self._terms_of(site)))

    def _add(self, totals: list[tuple[str, Tensor]], label: str, terms: Tensor) -> None:
        self.terms.append(terms)
        totals.append((label, total(terms)))


def _idle_entries_density(site: Site, free: Tensor, log_jacobian: Tensor | None) -> Tensor:
    """Make the entries that ``obs_mask`` leaves flat standard normal when unconstrained."""
    batch_dims = len(site.fn.batch_shape)
    terms = per_batch(-0.5 * (free * free + math.log(math.tau)), batch_dims)
    if log_jacobian is not None:
        terms = terms - per_batch(log_jacobian, batch_dims)
    in_use = torch.as_tensor(site.msg["mask"], device=free.device)
    # A mask may be larger than the site; an entry is then idle only if it is masked throughout.
    in_use = in_use.expand(np.broadcast_shapes(in_use.shape, terms.shape))
    return torch.where(in_use.sum_to_size(terms.shape).bool(), 0.0, terms)
