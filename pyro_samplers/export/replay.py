"""Runs the model again at the draws, for what the sampler did not keep."""

import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..target.choose_bijection import bijection_for
from ..target.density import guard_mixture_components, log_terms, weighted
from ..target.latent import float_tensors
from ..target.program import PYRO_LOCK, Program, StopModel
from ..target.site import Site
from ..target.supports import declared_support
from .batching import map_over_draws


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
        missing: Latent sites that have no draws.
        deterministic: Deterministic sites.
        observed: Observed sites; factors are not among them.
        likelihoods: Those of them that have a density.
        data: The observed values that do not depend on latents.
    """

    def __init__(self, program: Program, draws: Mapping[str, Tensor]) -> None:
        self._program = program
        self.draws = dict(draws)
        try:
            self._sites = self._probe(0, narrow=False)
        except RuntimeError:  # as from multiplying float32 data by a widened draw
            self._sites = self._probe(0, narrow=True)
        last = self._probe(-1, narrow=False)
        others = {name: site for name, site in self._sites.items() if name not in draws}
        self.missing = [name for name, site in others.items() if site.is_latent]
        self.deterministic = [name for name, site in others.items() if site.is_deterministic]
        observed = {
            name: site
            for name, site in others.items()
            if not (site.is_latent or site.is_deterministic or site.is_factor)
        }
        self.observed = list(observed)
        self.likelihoods = [name for name, site in observed.items() if site.mask is not False]
        self.data = {
            name: torch.as_tensor(site.value).clone()
            for name, site in observed.items()
            if name in last and _is_same_data(site.value, last[name].value)
        }

    def exported_draws(self) -> dict[str, Tensor]:
        """With discrete sites as integers, though the model may take them as floats."""
        supports = {name: declared_support(site.fn) for name, site in self._sites.items()}
        return {
            name: value.long() if getattr(supports.get(name), "is_discrete", False) else value
            for name, value in self.draws.items()
        }

    @torch.no_grad()
    def _probe(self, index: int, narrow: bool) -> dict[str, Site]:
        sites = {}

        def on_site(site: Site) -> None:
            sites[site.name] = site
            if site.is_latent and site.name in self.draws:
                self._restore_dtype(site, narrow)
                site.value = self.draws[site.name][index, index]
            elif site.is_latent:
                site.value = any_value(site)

        self._program.run(on_site)
        return sites

    def _restore_dtype(self, site: Site, even_if_lossy: bool) -> None:
        draws = self.draws[site.name]
        if getattr(declared_support(site.fn), "is_discrete", False):
            dtype = site.fn.sample().dtype
        else:
            dtypes = [tensor.dtype for tensor in float_tensors([site.core])] or [draws.dtype]
            dtype = functools.reduce(torch.promote_types, dtypes)
        if dtype != draws.dtype and (even_if_lossy or (draws.to(dtype) == draws).all()):
            self.draws[site.name] = draws.to(dtype)

    @torch.no_grad()
    def evaluate(self, names: Sequence[str]) -> dict[str, Tensor]:
        """At every draw, each named site's value if deterministic, else its log likelihood."""
        if not names:
            return {}
        leading = next(iter(self.draws.values())).shape[:2]
        flat = {name: value.flatten(0, 1) for name, value in self.draws.items()}
        held = float_tensors([[site.core, site.value] for site in self._sites.values()])
        results = map_over_draws(
            functools.partial(self._evaluate_one, frozenset(names)),
            flat,
            elements_per_draw=sum(tensor.numel() for tensor in held),
        )
        return {name: value.unflatten(0, leading) for name, value in results.items()}

    def _evaluate_one(self, names: frozenset[str], draw: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = {}

        def on_site(site: Site) -> None:
            if site.is_latent:
                site.value = draw[site.name]
            elif site.name in names:
                results[site.name] = site.value if site.is_deterministic else _pointwise(site)
                if len(results) == len(names):
                    raise StopModel

        self._program.run(on_site)
        return results

    def plates(self, name: str, shape: Sequence[int], pointwise: bool = False) -> dict[int, str]:
        """The plate of each axis of a site's value, or of its log likelihood, that has one."""
        if name not in self._sites:
            return {}
        site = self._sites[name]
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


def _pointwise(site: Site) -> Tensor:
    terms = weighted(site, log_terms(site, guard_mixture_components))
    return terms.sum(tuple(range(-site.folded_dims, 0))) if site.folded_dims else terms


def any_value(site: Site) -> Tensor:
    """A stand-in for a latent with no draws, so that the rest of the model can be seen."""
    try:
        return site.fn.sample()
    except NotImplementedError:
        bijection = bijection_for(site.core, open_ended=False)
        return bijection.forward(torch.rand(bijection.free_shape(site.shape)))[0]


def _is_same_data(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor):
        return isinstance(first, int | float) and first == second
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
