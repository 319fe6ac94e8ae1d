"""Sums out the sites that are marked for enumeration, and draws them given the rest.

As in Pyro, such a site takes all its values at once, along a dimension to the left of the plates,
and ``pyro.markov`` frees dimensions for reuse. Set-up holds the result to plain runs of the model.

Unmarked sites are summed out too if they are tied to each other, so that they would mix slowly or
not at all one at a time, and if that is cheap.
"""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext, suppress
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compiler import ties_ignored
from ...options import listed
from ..constraints.supports import bounds, declared_support, elementary
from ..density import weighted
from ..errors import FAILED_EVALUATION, ModelError
from ..latent import UNMARKED, Latent, visit
from ..patches.repeats import CommonSubexpressions, likeness, stacked
from ..program import isolated
from ..scoring import Score, site_terms
from ..setup.survey import Survey
from ..site import Site
from .elimination import Elimination, Scope, Variable

_MOST_CHECKS, _CHECKED_SITES = 12, 1000  # one run of a long loop tries many values by itself
_MOST_UNMARKED_VALUES = 64  # joint ones in scope at once
_MOST_ELEMENTS = 2**23  # of a tensor with many enumerated dimensions
_JITTERS = 0.5, 0.02, 0.0


class SumsOut(IntEnum):
    """Which finite sites to sum out."""

    NONE = 0
    MARKED = 1
    TIED = 2  #: unmarked ones too, if they are tied to each other and have few joint values


class _Mismatch(ModelError):
    """The enumerated terms are not those of a plain run."""


class _Stack(NamedTuple):
    """The terms of some like sites, as ``Elimination`` takes them."""

    names: list[str]
    scopes: tuple[Scope, ...]
    terms: Tensor


def enumeration_of(found: Survey, sums_out: SumsOut) -> tuple[Enumeration | None, str]:
    """The sites to sum out, if any, and why the marked ones are not among them, if they are not.

    The model has run, so any error shows only that it does not broadcast over their values.
    """
    marked, every = _chosen(found, {"parallel"}), _chosen(found, {"parallel", UNMARKED})
    if sums_out == SumsOut.TIED and len(every) > max(len(marked), 1):
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Enumeration(found, every, set(every) - set(marked)), ""
    try:
        return Enumeration(found, marked) if marked else None, ""
    except Exception as error:
        return None, str(error) or repr(error)


def _chosen(found: Survey, marks: set[str]) -> list[str]:
    """Without counts if any discrete site is left to be sampled, which might set their range."""
    lattices = {name: x.lattice for name, x in found.latents.items() if x.lattice}
    names = [name for name in lattices if found.latents[name].mark in marks]
    return [name for name in names if len(names) == len(lattices) or not lattices[name].may_grow]


class _BoundedSize(TorchFunctionMode):
    """A context that stops a model which combines ever more enumerated dimensions."""

    def __init__(self, usual_dims: int) -> None:
        super().__init__()
        self._usual_dims = usual_dims

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.dim() > self._usual_dims:
            if result.numel() > _MOST_ELEMENTS:
                raise ModelError("too many of them are tied together")
        return result


class Enumeration:
    """Some finite sites of a model, and how to sum them out.

    Attributes:
        sites: Those that are summed out.
        latents: The others.
        program: The model with the former held at their first values, which the latter's
            distributions do not depend on.

    Raises:
        Exception: Of any kind, if the model does not broadcast over the sites' values.
    """

    def __init__(self, found: Survey, names: list[str], unmarked: Collection[str] = ()) -> None:
        self.sites, self.unmarked = {name: found.latents[name] for name in names}, unmarked
        self.latents = {name: x for name, x in found.latents.items() if name not in self.sites}
        self.plans = found.shortcuts
        self.plate_dims = max(found.plate_dims, *[len(x.free_shape) for x in self.sites.values()])
        self.variables = {name: _variable(x, self.plate_dims) for name, x in self.sites.items()}
        first = {name: np.zeros(x.free_shape, dtype=int) for name, x in self.sites.items()}
        self.program = found.program._replace(held=self.values(first))
        self._orders: dict[Any, Elimination] = {}
        self.shares = True
        try:
            self.order = self._checked_near(found.free).order
        except _Mismatch:
            self.shares = False
            self.order = self._checked_near(found.free).order

    def values(self, indices: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        """The sites' values, from their places in their supports."""
        return {name: _value(self.sites[name], x) for name, x in indices.items()}

    def any_indices(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Random places in the sites' supports, which lean to one end as far as chance has it."""
        lean = np.exp(random.normal())
        return {
            name: (random.random(self.sites[name].free_shape) ** lean * size).astype(int) % size
            for name, (size, _) in self.variables.items()
        }

    def score(self, free: Mapping[str, Tensor]) -> Score:
        """Score the model at unconstrained values of the other latents."""
        run = _Run(self)
        with run.sharing():
            score = Score(self.program, self.latents, free, None, run.add)
        plain, stacks = run.stacks()
        for stack in plain:
            score.add_terms(stack.names[0], stack.terms)
        for terms in self._elimination(stacks).marginal([stack.terms for stack in stacks]):
            score.add_terms(f"the sum over {listed(self.sites, limit=3)}", terms)
        return score

    def sample(self, values: Mapping[str, Tensor], uniforms: Tensor) -> Tensor:
        """Draw the sites' indices given the other latents' values, joined in ``order``."""
        run = _Run(self)

        def on_latent(latent: Latent, site: Site) -> None:
            site.value = latent.marked(values[site.name].to(latent.value_dtype))
            run.add(site)

        with run.sharing():
            visit(self.program, self.latents, on_latent, run.add)
        stacks = run.stacks()[1]
        elimination = self._elimination(stacks)
        sizes = {name: math.prod(self.variables[name].plates) for name in elimination.order}
        with ties_ignored():
            drawn = elimination.sample([stack.terms for stack in stacks], uniforms)
        if elimination.order == self.order:
            return drawn
        parts = dict(zip(sizes, drawn.split(list(sizes.values())), strict=True))
        return torch.cat([parts[name] for name in self.order])

    def _elimination(self, stacks: list[_Stack]) -> Elimination:
        if (scopes := tuple(stack.scopes for stack in stacks)) not in self._orders:
            self._orders[scopes] = Elimination(self.variables, scopes)
        return self._orders[scopes]

    def agrees_at(self, free: Mapping[str, Tensor]) -> bool:
        """Whether the enumerated terms are those of plain runs at a point."""
        try:
            with suppress(*FAILED_EVALUATION), torch.no_grad():
                self._check(free, *self._stacks_at(free))
        except _Mismatch:
            return False
        return True

    @torch.no_grad()
    def _checked_near(self, start: Mapping[str, Tensor]) -> Elimination:
        """Away from the start, whose zeros could hide a term, but at a finite density."""
        random = np.random.default_rng(0)
        for jitter in _JITTERS:
            free = dict(start)
            for name in (name for name, latent in self.latents.items() if not latent.lattice):
                step = random.uniform(-jitter, jitter, start[name].shape)
                free[name] = start[name] + start[name].new_tensor(step)
            with suppress(*FAILED_EVALUATION if jitter else ()), _BoundedSize(self.plate_dims + 3):
                plain, stacks = self._stacks_at(free)
                totals = self._elimination(stacks).marginal([stack.terms for stack in stacks])
                if all(total.isfinite().all() for total in totals):
                    break
        ties = [scope for stack in stacks for scope in stack.scopes if len(scope) > 1]
        if self.unmarked and not any(name in self.unmarked for scope in ties for name in scope):
            raise ModelError("a sweep draws them exactly")
        self._check(free, plain, stacks)
        return self._elimination(stacks)

    def _stacks_at(self, free: Mapping[str, Tensor]) -> tuple[list[_Stack], list[_Stack]]:
        run = _Run(self)
        with run.sharing():
            Score(self.program, self.latents, free, None, run.add)
        return run.stacks()

    def _check(self, free: Mapping[str, Tensor], plain: list[_Stack], stacks: list[_Stack]) -> None:
        """Pick entries from the enumerated terms, and compare them with those of plain runs."""
        random = np.random.default_rng(0)
        for _ in range(min(1 + _CHECKED_SITES // len(self.plans | self.sites), _MOST_CHECKS)):
            indices = self.any_indices(random)
            expected = self._plain_terms(free, indices)
            for name, terms in self._terms_at(plain + stacks, indices):
                if not _agree(terms, expected.pop(name, np.zeros_like(terms))):
                    raise _Mismatch(f"site {name!r} does not broadcast over their values")
            if expected:
                raise _Mismatch(f"site {listed(expected)} appears in only some runs")

    def _plain_terms(
        self, free: Mapping[str, Tensor], indices: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        found = {}

        def add(site: Site) -> None:
            if site.mask is not False:
                terms = _unfolded(site, site_terms(site, self.plans.get(site.name)))
                found[site.name] = terms.numpy(force=True)

        Score(self.program._replace(held=self.values(indices)), self.latents, free, None, add)
        return found

    def _terms_at(
        self, stacks: list[_Stack], indices: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[str, np.ndarray]]:
        for names, scopes, terms in stacks:
            for name, scope, row in zip(names, scopes, terms.numpy(force=True), strict=True):
                plates = np.indices(row.shape[len(scope) :], sparse=True)
                places = [indices[x].reshape(self.variables[x].plates) for x in scope]
                yield name, row[(*places, *plates)]


class _Run:
    """One run of the model with the marked sites enumerated."""

    def __init__(self, enumeration: Enumeration) -> None:
        self._of = enumeration
        self._sites: list[tuple[Site, dict[int, str]]] = []  # with the owner of each dimension
        self._latest: dict[int, str] = {}
        self._lasting: dict[int, str] = {}  # of the sites outside any pyro.markov
        self._in_markov: dict[str, tuple[int, int]] = {}  # a site's dimension and depth
        self._supports: dict[Any, Tensor] = {}

    def sharing(self) -> Any:
        return CommonSubexpressions() if self._of.shares else nullcontext()

    def add(self, site: Site) -> None:
        infer, visible = site.msg["infer"], dict(self._lasting)
        for name, depth in infer.get("_markov_scope", {}).items():
            if name in self._in_markov and self._in_markov[name][1] == depth:
                visible[self._in_markov[name][0]] = name
        if site.name in self._of.sites:
            self._enumerate(site, visible)
        if site.mask is not False:
            self._sites.append((site, self._latest | visible))

    def _enumerate(self, site: Site, visible: dict[int, str]) -> None:
        """Dimensions are counted leftwards from the plates."""
        of, name = self._of, site.name
        dim = next(dim for dim in count() if dim not in visible)
        self._latest[dim] = visible[dim] = name
        joint = math.prod(of.variables[x].size for x in visible.values())
        if of.unmarked and joint > _MOST_UNMARKED_VALUES:
            raise ModelError("too many of them are in scope at once")
        if "_markov_depth" in site.msg["infer"]:
            self._in_markov[name] = dim, site.msg["infer"]["_markov_depth"]
        else:
            self._lasting[dim] = name
        latent = of.sites[name]
        if (key := (dim, latent.lattice, latent.shape == latent.free_shape)) not in self._supports:
            indices = np.arange(of.variables[name].size).reshape(-1, *[1] * (dim + of.plate_dims))
            self._supports[key] = _value(latent, indices)
        site.value = self._supports[key]
        if site.mask is False:  # so that it has a term, though a flat one
            site.mask = torch.zeros((), dtype=torch.bool, device=latent.device)
        if (lattice := latent.lattice) and lattice.may_grow:
            ends = lattice.low, lattice.low + of.variables[name].size - 1
            limits = zip(bounds(elementary(declared_support(site.core))), ends, strict=True)
            if any(torch.as_tensor(limit != end).any() for limit, end in limits):
                raise ModelError(
                    f"The range of site {name!r} varies, so it cannot be summed out. "
                    'Give it infer={"enumerate": None}.'
                )

    def stacks(self) -> tuple[list[_Stack], list[_Stack]]:
        """The terms that depend on no enumerated site, and those that do."""
        of, alike, found = self._of, defaultdict(list), list[_Stack]()
        with isolated():
            for site, owners in self._sites:
                plan = of.plans.get(site.name)
                is_alone = not of.shares or (plan and plan.stand_in is not None)
                kinds = tuple(of.variables[name] for name in owners.values())
                key = site.name if is_alone else (likeness(site), tuple(owners), kinds)
                alike[key, of.variables.get(site.name)].append((site, owners))
            for members in alike.values():
                found.append(self._stack(*zip(*members, strict=True)))
        return [x for x in found if not x.scopes[0]], [x for x in found if x.scopes[0]]

    def _stack(self, sites: tuple[Site, ...], owners: tuple[dict[int, str], ...]) -> _Stack:
        of, site, width = self._of, sites[0], len(owners[0])
        rank = width + of.plate_dims
        if len(sites) == 1:
            terms = _unfolded(site, site_terms(site, of.plans.get(site.name)))
        else:
            site = stacked(sites, rank + site.folded_dims)
            terms = _unfolded(site, site_terms(site, None))
        terms = terms.reshape((1,) * (1 + rank - terms.dim()) + terms.shape)
        if terms.dim() > 1 + rank or len(terms) not in (1, len(sites)):
            raise _Mismatch(f"site {site.name!r} does not broadcast over their values")
        sizes = {width - 1 - axis: size for axis, size in enumerate(terms.shape[1 : 1 + width])}
        dims = [dim for dim, size in sizes.items() if size > 1 or owners[0][dim] == site.name]
        if any(sizes[dim] != of.variables[owners[0][dim]].size for dim in dims):
            raise _Mismatch(f"site {site.name!r} does not broadcast over their values")
        shape = *[sizes[dim] for dim in dims], *terms.shape[1 + width :]
        terms = terms.reshape(len(terms), *shape).expand(len(sites), *shape)
        scopes = tuple(tuple(each[dim] for dim in dims) for each in owners)
        return _Stack([site.name for site in sites], scopes, terms)


def _variable(latent: Latent, plate_dims: int) -> Variable:
    assert latent.lattice and latent.lattice.size
    shape = latent.free_shape
    return Variable(latent.lattice.size, (1,) * (plate_dims - len(shape)) + tuple(shape))


def _value(latent: Latent, indices: np.ndarray) -> Tensor:
    assert latent.lattice
    is_one_hot = latent.shape != latent.free_shape
    values = np.eye(latent.shape[-1])[indices] if is_one_hot else indices + latent.lattice.low
    return torch.tensor(values, dtype=latent.lattice.dtype, device=latent.device)


def _unfolded(site: Site, terms: Tensor) -> Tensor:
    """A site's weighted terms, summed over the dimensions of ``to_event``."""
    terms = weighted(site, terms)
    return terms.sum(tuple(range(-site.folded_dims, 0))) if site.folded_dims else terms


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    found, expected = (np.fmax(x.ravel(), -math.inf) for x in (found, expected))
    slack = 1000 * np.finfo(np.result_type(expected, np.float32)).eps
    return found.size == expected.size and np.allclose(found, expected, slack, slack)
