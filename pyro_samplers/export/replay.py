"""The model run again at the draws, for what the sampler did not keep."""

import copy
import functools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler import continuous, precisely
from ..particles.mapping import DrawFunction, map_over_draws
from ..target import Layout
from ..target.constraints.choose_bijection import bijection_for
from ..target.constraints.supports import has_discrete_support
from ..target.density import (
    Guard,
    guard_everything,
    guard_mixture_components,
    log_terms,
    stand_in_for,
    weighted,
)
from ..target.latent import observed_half, value_dtype
from ..target.program import PYRO_LOCK, Program, StopModel, isolated
from ..target.site import Site, pad_right

MISSING_LATENT = "A latent is absent if save_params leaves it out or the kernel sums it out."


@contextmanager
def preserved_random_state(device: torch.device) -> Iterator[None]:
    with PYRO_LOCK, torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class Replay:
    """A model's sites sorted by kind, and their values at draws of shape (chain, draw, ...).

    Attributes:
        draws: The draws, each in its site's dtype, which Pyro's driver may have widened.
            Those that it would round stay as they are.
        sites: Every site, at the first draw.
        missing: Latent sites that have no draws.
        deterministic: Deterministic sites.
        observed: Observed sites; factors are not among them.
        likelihoods: Those of them that have a density.
        factors: Sites of ``pyro.factor``.
        gaps: For each latent that ``obs_mask`` made, the observed site that it completes.
        priors: For each other latent that has a density, the site that holds it.
        data: The observed values that do not depend on latents.
    """

    def __init__(self, program: Program, draws: Mapping[str, Tensor]) -> None:
        self.program = program
        self.draws = dict(draws)
        self.leading = next(iter(draws.values())).shape[:2]
        self._rounded: dict[str, torch.dtype] = {}  # sites whose own dtype would change the draws
        self._pooled: dict[str, torch.Size] = {}  # the shape to which a site's terms are summed
        try:
            self.sites, self._last = self._probe(0, narrow=True), self._probe(-1, narrow=True)
        except RuntimeError:  # as if NUTS ran in the float64 of its start, and the model needs that
            self._rounded = {}
            self.sites, self._last = self._probe(0, narrow=False), self._probe(-1, narrow=False)
        others = {name: site for name, site in self.sites.items() if name not in draws}
        others = {name: site for name, site in others.items() if "prior_of" not in site.msg}
        self.missing = [name for name, site in others.items() if site.is_latent]
        self.deterministic = [name for name, site in others.items() if site.is_deterministic]
        self.factors = [name for name, s in others.items() if s.is_factor and s.mask is not False]
        observed = {
            name: site
            for name, site in others.items()
            if not (site.is_latent or site.is_deterministic or site.is_factor)
        }
        self.observed = list(observed)
        self.likelihoods = [name for name, site in observed.items() if site.mask is not False]
        self.gaps = {name: half for name in self.sites if (half := observed_half(name, observed))}
        self.priors = {
            site.msg.get("prior_of", name): name  # a scan scores its latents in factors
            for name, site in self.sites.items()
            if "prior_of" in site.msg or (site.is_latent and name not in self.gaps)
            if site.mask is not False
        }
        self.data = {
            name: torch.as_tensor(site.value).clone()
            for name, site in observed.items()
            if name in self._last and _is_same(site.value, self._last[name].value)
        }
        with isolated():
            self._stand_ins = {name: stand_in_for(site) for name, site in observed.items()}
        self._imputed = {
            name: entries
            for name in observed.keys() & self._last.keys() - self.data.keys()
            if (entries := self._imputed_entries(observed[name])) is not None
        }

    def latents_among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.sites[name].is_latent]

    def pooled(self, names: Sequence[str]) -> "Replay":
        """A replay whose rows are those of the one latent among ``names``.

        The terms of the other named sites are summed over plates inside the latent's, as over the
        visits to a site whose occupancy is latent.
        """

        def frames(name: str) -> set[Any]:
            return set(self.sites[name].msg["cond_indep_stack"])

        latents = self.latents_among(names)
        if len(latents) != 1 or latents[0] not in self.terms or not (outer := frames(latents[0])):
            return self
        shape = self.terms[latents[0]].shape
        inner = [name for name in names if frames(name) > outer]
        pooled = copy.copy(self)
        pooled._pooled = {name: shape for name in inner if self.terms[name].numel() > shape.numel()}
        pooled.terms = pooled.terms_given({})
        return pooled

    def exported_draws(self) -> dict[str, Tensor]:
        """The draws, with discrete sites as integers and data in ``obs_mask``'s idle entries."""
        draws = dict(self.draws)
        for name in draws.keys() & self.sites.keys():
            site = self.sites[name]
            if self.gaps.get(name) in self.data and _is_same(site.mask, self._last[name].mask):
                in_use = pad_right(site.mask, len(site.core.event_shape))
                data = self.data[self.gaps[name]].to(draws[name].dtype)
                if np.broadcast_shapes(in_use.shape, data.shape, site.shape) == site.shape:
                    draws[name] = torch.where(in_use, draws[name], data)
            if has_discrete_support(site.fn):
                draws[name] = draws[name].nan_to_num().long()
        return draws

    def _imputed_entries(self, site: Site) -> Tensor | None:
        """Find where the model has filled gaps in the data with continuous latents."""
        moved = torch.as_tensor(site.value != self._last[site.name].value)
        if moved.all() or site.core.event_shape or has_discrete_support(site.fn):
            return None
        latents = torch.cat([draws[0, 0].flatten() for draws in self.draws.values()])
        return moved & torch.isin(site.value, latents.to(site.value))

    @torch.no_grad()
    def _probe(self, index: int, narrow: bool) -> dict[str, Site]:
        sites = {}

        def on_site(site: Site) -> None:
            sites[site.name] = site
            if site.is_latent and site.name in self.draws:
                draws = self.draws[site.name]
                if draws.shape[2:].numel() != site.shape.numel():
                    raise ValueError(
                        f"The draws of {site.name!r} have shape {tuple(draws.shape[2:])}, and the "
                        f"site now has {tuple(site.shape)}, so the model or its data have changed "
                        "since the run. To predict new groups, use ancestral_sample."
                    )
                restored = draws.to(value_dtype(site, draws.dtype))
                if restored is draws or (restored == draws).all():
                    self.draws[site.name] = restored
                elif narrow:
                    self._rounded[site.name] = restored.dtype
                site.value = (restored if narrow else self.draws[site.name])[index, index]
            elif site.is_latent:
                site.value = any_value(site)

        self.program.run(on_site)
        return sites

    @torch.no_grad()
    def evaluate(
        self, names: Sequence[str], held: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Evaluate each named site at every draw: its value if deterministic, else its terms.

        The latents in ``held`` take those values instead of their draws.
        """
        if not names:
            return {}
        flat = {name: value.flatten(0, 1) for name, value in self.draws.items()}
        plain = functools.partial(self._evaluate_one, frozenset(names), held or {})

        function = DrawFunction(
            plain,
            batched=lambda draw, _: plain(draw),
            repeatable=lambda draw, earlier: plain(draw, is_recorded=not earlier),
        )
        results = map_over_draws(function, flat, self.leading.numel(), "Evaluate")
        return {name: value.unflatten(0, self.leading) for name, value in results.items()}

    @functools.cached_property
    def terms(self) -> dict[str, Tensor]:
        """The log density of each site that has one, over its batch shape, at the first draw."""
        return self.terms_given({})

    @torch.no_grad()
    def terms_given(self, held: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Evaluate ``terms`` with other values for some latents."""
        sites = self.sites.items()
        names = frozenset(n for n, s in sites if not s.is_deterministic and s.mask is not False)
        return self._evaluate_one(names, held, {n: s.value for n, s in sites if s.is_latent})

    def masked(self, name: str) -> Tensor:
        """Find which of a site's ``terms`` have no data behind them."""
        site, terms = self.sites[name], self.terms[name]
        kept = torch.as_tensor(True if site.mask is None else site.mask, device=terms.device)
        if name in self._imputed:
            kept = kept & ~self._imputed[name]
        for _ in range(min(site.folded_dims, kept.dim())):
            kept = kept.any(-1)
        if name in self._pooled:
            shape = np.broadcast_shapes(kept.shape, terms.shape)
            return kept.expand(shape).long().sum_to_size(terms.shape) == 0
        return ~kept.expand(terms.shape)

    def _evaluate_one(
        self,
        names: frozenset[str],
        held: Mapping[str, Tensor],
        draw: Mapping[str, Tensor],
        is_recorded: bool = False,
    ) -> dict[str, Tensor]:
        """Evaluate the named sites at one draw.

        The model sees its own dtypes, and where they round a draw, it is repeated in float64.
        A recording needs no such repeat, as native code computes in float64.
        """
        if not self._rounded:
            return self._run(names, held, draw)
        layout = Layout({name: draw[name].shape for name in self._rounded}, self._rounded)
        dtypes: dict[str, torch.dtype] = {}

        def widened(flat: Tensor) -> tuple[Tensor, ...]:
            results = self._run(names, held, {**draw, **layout.unpack(continuous(flat))})
            dtypes.update({name: value.dtype for name, value in results.items()})
            return tuple(value.double() for value in results.values())

        flat = layout.pack(draw)
        exact = widened(flat) if is_recorded else precisely(widened, flat)[1]
        pairs = zip(dtypes.items(), exact, strict=True)
        return {name: x if dtype.is_floating_point else x.to(dtype) for (name, dtype), x in pairs}

    def _run(
        self, names: frozenset[str], held: Mapping[str, Tensor], draw: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        results = {}
        # Unlike a draw, held values may have zero density.
        guard = guard_everything if held else guard_mixture_components

        def on_site(site: Site) -> None:
            if site.is_latent:
                site.value = held[site.name] if site.name in held else draw[site.name]
            if site.name in names:
                results[site.name] = (
                    site.value if site.is_deterministic else self._pointwise(site, guard)
                )
                if len(results) == len(names):
                    raise StopModel

        self.program.run(on_site)
        return results

    def _pointwise(self, site: Site, guard: Guard) -> Tensor:
        terms = weighted(site, log_terms(site, guard, self._stand_ins.get(site.name)))
        if site.name in self._imputed:
            terms = torch.where(self._imputed[site.name], 0.0, terms)
        terms = terms.sum(tuple(range(-site.folded_dims, 0))) if site.folded_dims else terms
        return terms.sum_to_size(self._pooled[site.name]) if site.name in self._pooled else terms

    def plates(self, name: str, shape: Sequence[int], pointwise: bool = False) -> dict[int, str]:
        """The plate of each axis of a site's value, or of its log likelihood, that has one."""
        if name not in self.sites:
            return {}
        site = self.sites[name]
        frames = [frame for frame in site.msg["cond_indep_stack"] if frame.vectorized]
        event_dims = 0 if pointwise else len(getattr(site.fn, "event_shape", ()))

        def matches(event_dims: int) -> dict[int, str]:
            axes = {len(shape) - event_dims + frame.dim: frame for frame in frames}
            return {
                axis: frame.name
                for axis, frame in axes.items()
                if axis >= 0 and frame.size in (shape[axis], -1)  # -1: a plate with no size
            }

        # pyro.deterministic calls every dimension an event dimension, even inside a plate.
        guesses = range(event_dims, -1, -1) if site.is_deterministic else [event_dims]
        return max(map(matches, guesses), key=len)


def any_value(site: Site) -> Tensor:
    """A stand-in for a latent with no draws, so that the rest of the model can be seen."""
    try:
        return site.fn.sample()
    except NotImplementedError:
        bijection = bijection_for(site.core, open_ended=False)
        return bijection.forward(torch.rand(bijection.free_shape(site.shape)))[0]


def _is_same(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor):
        return isinstance(first, int | float) and first == second
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
