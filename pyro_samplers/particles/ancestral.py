"""Ancestral sampling: run the model forward, drawing each site given those before it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .. import options
from ..proposals.lkj import exact_lkj_draws
from ..target import PYRO_LOCK, ModelError, Sites, as_tensor, listed
from ..target.dtypes import narrowed
from ..target.latent import repeated_site, value_dtype
from ..target.program import Program
from ..target.site import Site
from .mapping import DrawFunction, Named, map_over_draws
from .samplers import sample_counts, sample_in_vmap, totals_by_row

_DEFAULT_COUNT = 1000


def ancestral_sample(
    model: Callable[..., Any],
    *args: Any,
    num_samples: int | None = None,
    given: Mapping[str, Any] | None = None,
    return_sites: Iterable[str] | None = None,
    **kwargs: Any,
) -> Sites:
    """Prior predictive draws of ``model(*args, **kwargs)``, or with ``given`` posterior ones.

    Observed sites are drawn afresh, in the shape of their data. Factors, masks and scales play no
    part. The model need not broadcast, and its sites may differ from run to run.

    Args:
        num_samples: The number of draws. By default one for each row of ``given``, or 1000.
        given: Draws of some latents, one in each row, such as ``mcmc.get_samples()``. If
            ``num_samples`` differs from their number, rows are taken at even intervals.
        return_sites: By default all: latent, observed and deterministic.

    Returns:
        For each site a tensor of shape ``(num_samples, *site_shape)``, with NaN where a run skipped
        the site or gave it fewer elements. A plate that subsamples gives its indices.
    """
    options.function("model", model)
    rows, count = _rows(given, num_samples)
    wanted = [return_sites] if isinstance(return_sites, str) else return_sites
    program, names = Program(model, args, kwargs), None if wanted is None else list(wanted)
    return simulate(program, rows, count, names, may_use_other_generators=True)


def simulate(
    program: Program,
    rows: Sites,
    count: int,
    wanted: list[str] | None,
    may_use_other_generators: bool,
) -> Sites:
    """Run a model forward ``count`` times, with the latents in ``rows`` taken from there."""

    def run(forward: _Forward) -> Sites:
        forms = forward.draw, forward.draw, forward.scored
        function = DrawFunction(*forms, True, may_use_other_generators)
        return map_over_draws(function, rows, count, "Simulate")

    forward = _Forward(program, wanted, rows)
    with PYRO_LOCK, torch.no_grad(), exact_lkj_draws():
        try:
            draws = run(forward)
        except RuntimeError:  # as from a product of float32 data with a float64 draw
            if not forward.is_wide:
                raise
            forward = _Forward(program, wanted, {})
            draws = run(forward)
    for what, names in ("given", rows), ("return_sites", forward.wanted or ()):
        if unknown := [name for name in names if name not in forward.seen]:
            raise ValueError(
                f"{what} names {listed(unknown)}. The model's sites are {listed(forward.seen)}."
            )
    return draws


def _rows(given: Mapping[str, Any] | None, num_samples: int | None) -> tuple[Sites, int]:
    count = None if num_samples is None else options.count("num_samples", num_samples)
    if given is not None and not isinstance(given, Mapping):
        raise ValueError(
            f"given must be a dict of draws, like mcmc.get_samples(), not {type(given).__name__}."
        )
    if not given:
        return {}, count or _DEFAULT_COUNT
    rows = {name: as_tensor(value).detach() for name, value in given.items()}
    lengths = {name: len(value) if value.dim() else 0 for name, value in rows.items()}
    if len(set(lengths.values())) > 1 or not (available := max(lengths.values())):
        raise ValueError(f"given must hold equally many draws of each site, and has {lengths}.")
    if count in (None, available):
        return rows, available
    picked = torch.arange(count) * available // count
    return {name: value[picked] for name, value in rows.items()}, count


class _Forward(Messenger):
    """One run of the model. ``seen`` gathers the names of the sites, in order."""

    def __init__(self, program: Program, wanted: list[str] | None, given: Sites) -> None:
        self._program, self.wanted = program, wanted
        self._given = given  # all draws of the sites that may keep float64 in a float32 model
        self.is_wide = False  #: whether any does
        self.seen: dict[str, None] = {}
        self._drawn: Sites = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def draw(self, row: Sites, zero: Tensor | None = None) -> Sites:
        """Run the model once. Under vmap, ``zero`` is a batch of zeros."""
        self._run(row, lambda site: self._sample(site, zero))
        return {name: value for name, value in self._drawn.items() if self._is_wanted(name)}

    def scored(self, row: Sites, earlier: Named) -> Named:
        """Draw the sites that ``earlier`` lacks, and also give each drawn site's log density.

        That shows whether two back ends agree on the distribution, though their draws differ.
        """
        found: Named = {}

        def sample(site: Site) -> Tensor:
            name = (site.name, len(found)) if site.msg["stop"] else site.name  # a step of a scan
            value = found[name] = earlier[name] if earlier else self._sample(site, None)
            found[name, "log density"] = site.core.log_prob(value).sum()
            return value.clone()

        self._run(row, sample)
        return found | {name: x for name, x in self._drawn.items() if self._is_wanted(name)}

    def _run(self, row: Sites, sample: Callable[[Site], Tensor]) -> None:
        self._drawn = {}
        self._program.run(functools.partial(self._on_site, row, sample), inner=self, scores=False)
        self.seen |= dict.fromkeys(self._drawn)

    def _is_wanted(self, name: str) -> bool:
        return self.wanted is None or name in self.wanted

    def _pyro_sample(self, msg: Any) -> None:
        fn = msg["fn"]
        if site_is_subsample(msg) and msg["value"] is None and fn.subsample_size is not None:
            msg["value"] = self._drawn[msg["name"]] = fn.sample()

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg.get("is_stacked") and not Site(msg).is_factor:
            self._drawn[msg["name"]] = msg["value"].clone()

    def _on_site(self, row: Sites, sample: Callable[[Site], Tensor], site: Site) -> None:
        if site.name in self._drawn:
            raise repeated_site(site.name)
        if site.is_factor:
            return
        if site.is_latent and site.name in row:
            site.value = self._adopt(site, row[site.name])
        elif not site.is_deterministic and site.msg.get("is_stacked"):  # in a scan
            site.msg["draw_step"] = sample
            return
        elif not site.is_deterministic:
            site.value = sample(site)
        self._drawn[site.name] = torch.as_tensor(site.value).clone()  # the model may write to it

    def _adopt(self, site: Site, value: Tensor) -> Tensor:
        if value.shape != site.shape:
            is_grouped = value.dim() and value.shape[1:] == site.shape
            raise ValueError(
                f"given[{site.name!r}] has draws of shape {tuple(value.shape)}, and the site has "
                f"shape {tuple(site.shape)}. "
                + (
                    "Give one draw in each row, not grouped by chain."
                    if is_grouped
                    else "The draws belong to other groups or rows than these arguments have. For "
                    f"new ones, leave {site.name!r} out of given, so that it is drawn afresh."
                )
            )
        if site.name not in self._dtypes:
            dtype = value_dtype(site, value.dtype)
            draws = self._given.get(site.name)
            if draws is not None and (draws.dtype, dtype) == (torch.float64, torch.float32):
                dtype = narrowed({site.name: draws}, {site.name: dtype}, leading=1)[site.name].dtype
                self.is_wide |= dtype == torch.float64
            self._dtypes[site.name] = dtype
        return value.to(self._dtypes[site.name], copy=True)

    def _sample(self, site: Site, zero: Tensor | None) -> Tensor:
        fn, data = site.fn, None if site.is_latent else torch.as_tensor(site.value)
        try:
            if data is not None:
                data_batch = data.shape[: max(data.dim() - len(fn.event_shape), 0)]
                # Torch's function of this name imports SymPy, which is slow.
                batch_shape = np.broadcast_shapes(fn.batch_shape, data_batch)
                fn = fn if batch_shape == fn.batch_shape else fn.expand(torch.Size(batch_shape))
            if (totals := totals_by_row(site.core, data)) is not None:
                value = sample_counts(site.core, totals, fn.batch_shape + fn.event_shape, zero)
            else:
                value = fn.sample() if zero is None else sample_in_vmap(fn, zero)
        except NotImplementedError:
            if data is not None and not self._is_wanted(site.name):
                return data
            remedy = "give its values in given" if data is None else "leave it out of return_sites"
            raise ModelError(
                f"Site {site.name!r} ({type(site.core).__name__}) is improper or has no sampler. "
                f"Give it a distribution that has one, or {remedy}."
            ) from None
        # Later code may multiply the value by data of the same width.
        is_wider = data is not None and data.is_floating_point() and value.is_floating_point()
        return value.to(data.dtype) if data is not None and is_wider else value
