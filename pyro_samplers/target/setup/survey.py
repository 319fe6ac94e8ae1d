"""Learns a model's structure in three runs, and refuses what cannot be sampled.

The first run finds the latents. The second repeats it, to expose a random density. The third is at
another point, and shows which conditions depend on latents: only those are tested while sampling.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from pyro.infer.autoguide.initialization import init_to_sample
from torch import Tensor

from ..base import START_RADIUS
from ..constraints.supports import is_users
from ..density import weighted
from ..errors import FAILED_EVALUATION, ModelError
from ..init_strategy import InitStrategy, adopt_suggestion, init_messenger, uniform_radius
from ..latent import Latent, observed_half, repeated_site
from ..program import Program
from ..scoring import Score, Shortcuts
from ..site import Site
from .inspection import Inspection, shortcuts_for
from .mistakes import naming_mistakes, refuse_empty_plate, refuse_half_precision
from .randomness import Seeding, refuse_hidden_draws

_ATTEMPTS = 100


class Survey(NamedTuple):
    latents: dict[str, Latent]
    shortcuts: dict[str, Shortcuts]
    prototypes: dict[str, Site]  #: latent sites of the first run whose density was finite
    program: Program  #: to run from now on
    seeding: Seeding
    free: dict[str, Tensor]  #: the first run's unconstrained values
    may_pile: bool  #: whether a factor or a user's likelihood may pile up mass
    plate_dims: int  #: the most batch dimensions of any site


Inspections = dict[str, Inspection]


@naming_mistakes()
def survey(program: Program, strategy: InitStrategy) -> Survey:
    latents, free, first = _first_valid_run(program, strategy)
    if all(latent.dtype.itemsize >= 4 for latent in latents.values()):  # else it is by choice
        for inspection in first.values():
            refuse_half_precision(inspection.site)

    def repeat() -> list[Tensor]:
        again = inspect(program, latents, free)
        _refuse_randomness(first, again)
        return [weighted(each.site, each.terms) for each in again.values()]

    seeding = refuse_hidden_draws(repeat, program)
    program = program._replace(model=seeding.steadied(program.model))
    elsewhere = _inspect_nearby(program, latents, free)
    # The second point has the first one's discrete values, so it cannot show what depends on them.
    settles = not any(latent.lattice for latent in latents.values())
    shortcuts = {
        name: shortcuts_for(first[name], elsewhere[name], settles)
        for name in first
        if name in elsewhere
    }
    prototypes = {
        name: first[name].site for name in latents if name in first and first[name].is_finite
    }
    observed = [each.site for each in first.values() if not each.site.is_latent]
    may_pile = settles and any(site.is_factor or is_users(type(site.core)) for site in observed)
    ranks = [weighted(x.site, x.terms).dim() - x.site.folded_dims for x in first.values()]
    found = _gathered(latents, first), shortcuts, prototypes, program, seeding
    return Survey(*found, free, may_pile, max(ranks, default=0))


def _gathered(latents: dict[str, Latent], seen: Inspections) -> dict[str, Latent]:
    """The latents, moved to the device that the data are on.

    A prior such as ``Normal(0, 1)`` is on the CPU all the same.
    """
    values = [inspection.site.value for inspection in seen.values()]
    device = next((x.device for x in values if torch.is_tensor(x) and not x.is_cpu), None)
    if device is None:
        return latents
    return {name: replace(latent, device=device) for name, latent in latents.items()}


def _first_valid_run(
    program: Program, strategy: InitStrategy
) -> tuple[dict[str, Latent], dict[str, Tensor], Inspections]:
    own = None if uniform_radius(strategy) is not None else strategy
    tries = [(own, START_RADIUS), (own, 0.1), (init_to_sample, START_RADIUS), (None, START_RADIUS)]
    for attempt in range(_ATTEMPTS):
        try:
            return _discover(program, *tries[attempt % len(tries)])
        except FAILED_EVALUATION as error:
            refuse_empty_plate(error)
            failure = error
    raise ModelError(
        f"The model failed at each of {_ATTEMPTS} starting points, with {failure!r}. Give a valid "
        "start with init_strategy=init_to_value(values=...). If a matrix factorisation failed, "
        "add a small multiple of the identity to the matrix, or use float64."
    ) from failure


def _discover(
    program: Program, strategy: InitStrategy | None, radius: float
) -> tuple[dict[str, Latent], dict[str, Tensor], Inspections]:
    latents: dict[str, Latent] = {}
    free: dict[str, Tensor] = {}
    inspections: Inspections = {}
    seen: set[str] = set()

    def on_site(site: Site) -> None:
        if site.name in seen:
            raise repeated_site(site.name)
        seen.add(site.name)
        if site.is_latent:
            fills_gaps = observed_half(site.name, seen) is not None
            latent = latents[site.name] = Latent.of(site, fills_gaps)
            # A start outside the support is reported later, when a chain tries it.
            free[site.name] = adopt_suggestion(latent, site, radius).nan_to_num(0.0, 0.0, 0.0)
            site.value, _ = latent.bijection(site).forward(free[site.name])
        if strategy is None and site.mask is not False:
            inspections[site.name] = Inspection(site)

    if strategy is None:
        program.run(on_site)
        return latents, free, inspections
    # A reparameterised site keeps the strategy's own value, so this run's densities are not quite
    # those at the point that it finds.
    program.run(on_site, init_messenger(strategy))
    return latents, free, inspect(program, latents, free)


def inspect(
    program: Program, latents: Mapping[str, Latent], free: Mapping[str, Tensor]
) -> Inspections:
    inspections: Inspections = {}

    def terms_of(site: Site) -> Tensor:
        inspection = inspections[site.name] = Inspection(site)
        return inspection.terms

    Score(program, latents, free, terms_of)
    return inspections


def _inspect_nearby(
    program: Program, latents: Mapping[str, Latent], free: Mapping[str, Tensor]
) -> Inspections:
    """Inspect at a second point, with autograd marking what depends on latents where it can."""
    differentiable = True
    for attempt in range(_ATTEMPTS):
        moved = {
            name: (
                free[name].detach() + latent.draw_free(0.0 if latent.lattice else 0.7**attempt)
            ).requires_grad_(differentiable)
            for name, latent in latents.items()
        }
        try:
            with torch.enable_grad():
                return inspect(program, latents, moved)
        except FAILED_EVALUATION:
            continue
        except RuntimeError:  # such as NumPy on a latent, which samplers without gradients allow
            if not differentiable:
                raise
            differentiable = False
    return {}


def _refuse_randomness(first: Inspections, second: Inspections) -> None:
    for name in {**first, **second}:
        if name not in first or name not in second or not first[name].agrees_with(second[name]):
            raise ModelError(
                f"The log density of site {name!r} differs between two runs at the same point. "
                "Draw every random quantity with pyro.sample, outside poutine.block, and remove "
                "random subsample indices and dropout."
            )
