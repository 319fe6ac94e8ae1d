"""The posterior of a Pyro model."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pyro
import torch
from pyro.distributions.constraints import positive_ordered_vector
from pyro.infer.autoguide.initialization import init_to_uniform
from torch import Tensor

from ..compiler.collector import collector_paused
from ..options import listed
from .base import PLACEHOLDER, START_RADIUS, Evaluation, Target
from .constraints.bijections import Between, Bijection, Circle
from .constraints.power_laws import Piles
from .constraints.supports import declared_support, elementary
from .density import total
from .discrete.enumeration import SumsOut, enumeration_of
from .errors import FAILED_EVALUATION, ModelError
from .init_strategy import InitStrategy, adopt_suggestion, init_messenger, uniform_radius
from .latent import Latent, visit
from .layout import Layout
from .program import Program, isolated
from .scoring import Score, site_terms
from .setup.explain import explain
from .setup.survey import Survey, inspect, survey
from .site import Site


class ModelTarget(Target):
    """The posterior of ``model(*args, **kwargs)`` over its latent sites.

    Those that ``sums_out`` chooses are summed out, if they can be.

    Raises:
        ModelError: If the model cannot be sampled. ``evaluate`` raises it too if the latent sites
            turn out to change.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        init_strategy: InitStrategy = init_to_uniform,
        allow_discrete: bool = False,
        sums_out: SumsOut = SumsOut.NONE,
    ) -> None:
        self._init_strategy = init_strategy
        program = Program(model, tuple(args), dict(kwargs or {}))
        found = self._read(program, sums_out)
        moved = [x for x in self._latents.values() if not (self.enumeration and x.lattice)]
        if not any(latent.free_shape.numel() for latent in moved):
            found = self._read(program._replace(model=partial(_with_placeholder, model)), sums_out)
        self._shortcuts, self._seeding = found.shortcuts, found.seeding
        self._prototypes = {n: site for n, site in found.prototypes.items() if n in self._latents}
        latents = self._latents.values()
        self.discrete = {latent.name: latent.lattice for latent in latents if latent.lattice}
        if self.discrete and not allow_discrete:
            raise ModelError(
                f"Latent site {listed(self.discrete)} is discrete, which this sampler does not "
                "support. Sum it out, or use Gibbs, Langevin, MetropolisHastings or SIR."
            )
        self.device = next(iter(latents)).device
        self._lay_out(self._latents)
        self._piles: Piles | None = None
        if found.may_pile:
            self._find_piles(self.unconstrained.pack(found.free).detach().to(self.device))

    @collector_paused()
    def _read(self, program: Program, sums_out: SumsOut) -> Survey:
        found = survey(program, self._init_strategy)
        self._latents, self._program, self.enumeration = found.latents, found.program, None
        if sums_out:
            self.enumeration, self.enumeration_fault = enumeration_of(found, sums_out)
        if self.enumeration:
            self._latents, self._program = self.enumeration.latents, self.enumeration.program
        return found

    def _lay_out(self, by_name: dict[str, Latent]) -> None:
        self._latents, latents = by_name, by_name.values()
        dtypes = {latent.name: latent.dtype for latent in latents}
        shapes = {latent.name: latent.shape for latent in latents}
        free_shapes = {latent.name: latent.free_shape for latent in latents}
        self.constrained = Layout(shapes, dtypes, self.device)
        self.unconstrained = Layout(free_shapes, dtypes, self.device)

    def _find_piles(self, start: Tensor) -> None:
        """Find the mass that is piled at the bounds of intervals.

        The sites that have any become float64, which resolves them up to their limits.
        """
        intervals = {name: onto for name, onto in self.bijections.items() if type(onto) is Between}
        if not intervals or (piles := Piles.suspected(self, intervals, start)) is None:
            return
        narrow = self._latents
        wide = {name: replace(narrow[name], dtype=torch.float64) for name in piles.sites(self)}
        self._lay_out(narrow | wide)
        self._piles = piles.confirmed(self, start)
        if self._piles is None:
            self._lay_out(narrow)

    @property
    def piled_sites(self) -> list[str]:
        """The sites whose density is continued beyond the rounding of a bound."""
        return self._piles.sites(self) if self._piles else []

    @cached_property
    def bijections(self) -> dict[str, Bijection]:
        """Each latent's bijection as it was first seen, if its density was finite there."""
        with isolated():
            return {n: self._latents[n].bijection(site) for n, site in self._prototypes.items()}

    def positive_ordered_columns(self) -> list[Tensor]:
        layout = self.unconstrained
        return [
            torch.arange(layout.size)[layout.spans[name]].reshape(-1, site.shape[-1])
            for name, site in self._prototypes.items()
            if elementary(declared_support(site.fn)) is positive_ordered_vector
            and site.shape.numel()
            and site.shape[-1] > 1
        ]

    def visit(self, on_latent: Callable[[Latent, Site], None], inner: Any = None) -> None:
        """Run the model up to its last latent. ``on_latent`` must set each one's value."""
        visit(self._program, self._latents, on_latent, inner=inner)

    def evaluate(self, position: Tensor) -> Evaluation:
        if self._piles:
            return self._piles.continued(self._evaluate, position)
        return self._evaluate(position)

    def _evaluate(self, position: Tensor) -> Evaluation:
        score = self._score(position)
        log_jacobian = self.add_up(term for _, term in score.jacobians)
        log_density = self.add_up(term for _, term in score.densities)
        if score.jacobians:
            log_density = log_density + log_jacobian
        return Evaluation(log_density, log_jacobian, self.constrained.pack(score.values))

    def terms(self, position: Tensor) -> Tensor:
        return torch.cat([terms.reshape(-1).double() for terms in self.shaped_terms(position)])

    def shaped_terms(self, position: Tensor) -> list[Tensor]:
        """The terms of the log density, with each site's in the shape of its plates."""
        return self._score(position).terms

    def unconstrain(self, values: Tensor) -> Tensor:
        given = self.constrained.unpack(values)
        free = {}

        def on_latent(latent: Latent, site: Site) -> None:
            free[site.name], _ = latent.assign(site, given[site.name])

        self.visit(on_latent)
        return self.unconstrained.pack(free)

    def sample_prior(self, held: Mapping[str, Tensor] | None = None) -> Tensor:
        values = dict(held or {})
        self._require_proper_prior(values)

        def on_latent(latent: Latent, site: Site) -> None:
            if site.name in values:
                latent.assign(site, values[site.name])
                return
            try:
                with self._seeding.samplers_draws():
                    value = site.fn.rsample() if site.fn.has_rsample else site.fn.sample()
            except NotImplementedError:
                raise _no_prior([site.name]) from None
            site.value = values[site.name] = latent.marked(value.detach().to(latent.value_dtype))

        self.visit(on_latent)
        return self.constrained.pack(values)

    def log_prior(self, values: Tensor, held: Collection[str] = ()) -> Tensor:
        self._require_proper_prior(held)
        given = self.constrained.unpack(values)
        terms = []

        def on_latent(latent: Latent, site: Site) -> None:
            _, inside = latent.assign(site, given[site.name])
            if site.name in held:
                return
            term = total(self._terms_of(site))
            terms.append(term if inside is None else torch.where(inside, term, -math.inf))

        self.visit(on_latent)
        return self.add_up(terms)

    def draw_start(self) -> Tensor:
        radius = uniform_radius(self._init_strategy)
        if radius is not None and not self.discrete:
            return self._draw_uniform(radius=radius)
        free = {}

        def on_latent(latent: Latent, site: Site) -> None:
            with self._seeding.samplers_draws():
                free[site.name] = adopt_suggestion(latent, site, radius or START_RADIUS)

        try:
            self.visit(on_latent, init_messenger(self._init_strategy))
        except FAILED_EVALUATION:
            # Evaluating the start fails in the same way, and the caller then tries again.
            free = {name: latent.draw_free(0.0) for name, latent in self._latents.items()} | free
        return self.unconstrained.pack(free).detach()

    def draw_dispersed(self, count: int) -> Tensor:
        """Draw widely spread positions.

        Even rows are uniform on (-2, 2); odd ones follow the priors as first seen.
        """
        starts = self._draw_uniform(count)
        if count < 2:
            return starts
        prior_like = starts[1::2].clone()
        with isolated(), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a poor draw is only a poor candidate
            for name, site in self._prototypes.items():
                bijection = self.bijections[name]
                if isinstance(bijection, Circle):  # uniform starts go most of the way round
                    continue
                try:
                    free = bijection.inverse(site.fn.sample((count // 2,)))
                except (RuntimeError, ValueError):  # includes NotImplementedError
                    continue
                prior_like[:, self.unconstrained.spans[name]] = free.reshape(count // 2, -1)
        starts[1::2] = torch.where(prior_like.isfinite(), prior_like, starts[1::2])
        return starts

    def explain(self, position: Tensor) -> str:
        def terms_at(position: Tensor) -> list[tuple[str, Tensor]]:
            score = self._score(position)
            return score.jacobians + score.densities

        def violations() -> list[str]:
            free = self.unconstrained.unpack(position.detach())
            seen = inspect(self._program, self._latents, free).values()
            found = [each.violation(label) for each in seen for label in each.conditions]
            return [sentence for sentence in found if sentence]

        return explain(terms_at, self.unconstrained, position, violations)

    def add_up(self, terms: Iterable[Tensor]) -> Tensor:
        terms = iter(terms)
        first = next(terms, None)
        if first is None:
            return torch.zeros((), dtype=torch.float64, device=self.device)
        return sum(terms, first)

    def _score(self, position: Tensor) -> Score:
        free = self.unconstrained.unpack(position)
        if self.enumeration:
            return self.enumeration.score(free)
        return Score(self._program, self._latents, free, self._terms_of)

    def _terms_of(self, site: Site) -> Tensor:
        return site_terms(site, self._shortcuts.get(site.name))

    def _require_proper_prior(self, held: Collection[str]) -> None:
        drawn = [latent for name, latent in self._latents.items() if name not in held]
        if improper := [latent.name for latent in drawn if latent.is_improper]:
            raise _no_prior(improper)


def _with_placeholder(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    pyro.sample(PLACEHOLDER, pyro.distributions.Normal(torch.zeros(()).double(), 1.0))
    return model(*args, **kwargs)


def _no_prior(names: list[str]) -> ModelError:
    return ModelError(
        f"The prior of site {listed(names)} is improper or has no sampler, so it cannot serve as a "
        "proposal. Give the site a proper prior, or choose another proposal."
    )
