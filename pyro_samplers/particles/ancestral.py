"""Ancestral sampling: run the model forward, drawing each site given those before it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .. import options
from ..proposals.lkj import exact_lkj_draws
from ..proposals.randomness import REPLAYS, draws_only_from_torch
from ..target import PYRO_LOCK, ModelError, as_tensor, listed
from ..target.dtypes import narrowed
from ..target.latent import repeated_site, value_dtype
from ..target.program import Program
from ..target.site import Site
from .batched import sample_in_vmap, stack_ragged

Sites = dict[str, Tensor]
_DEFAULT_COUNT = 1000
_ELEMENTS_PER_CHUNK = 1 << 21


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
    if not callable(model):
        raise ValueError(f"model must be callable, not {model!r}.")
    rows, count = _rows(given, num_samples)
    wanted = [return_sites] if isinstance(return_sites, str) else return_sites
    make = functools.partial(
        _Forward, Program(model, args, kwargs), None if wanted is None else list(wanted)
    )
    doubles = {name: value for name, value in rows.items() if value.dtype == torch.float64}
    singles = narrowed(doubles, dict.fromkeys(doubles, torch.float32), leading=1)
    forward = make([name for name, value in singles.items() if value.dtype == torch.float64])
    with PYRO_LOCK, torch.no_grad(), exact_lkj_draws():
        try:
            draws = _in_batches(forward, rows, count) or _one_by_one(forward, rows, count)
        except RuntimeError:  # as from a product of float32 data with a float64 draw
            if not forward.wide:
                raise
            forward = make(())
            draws = _in_batches(forward, rows, count) or _one_by_one(forward, rows, count)
    for what, names in ("given", rows), ("return_sites", forward.wanted or ()):
        if unknown := [name for name in names if name not in forward.sizes]:
            raise ValueError(
                f"{what} names {listed(unknown)}. The model's sites are {listed(forward.sizes)}."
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
    count = count or available
    picked = torch.arange(count) * available // count
    return {name: value[picked] for name, value in rows.items()}, count


class _Forward(Messenger):
    """One run of the model. ``sizes`` gathers the number of elements of every site seen."""

    def __init__(self, program: Program, wanted: list[str] | None, wide: Collection[str]) -> None:
        self._program, self.wanted = program, wanted
        self.wide = wide  #: the given sites that keep float64, whatever the model's dtype
        self.sizes: dict[str, int] = {}
        self._drawn: Sites = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def draw(self, row: Sites, zero: Tensor | None = None) -> Sites:
        """Under vmap, ``zero`` is a batch of zeros."""
        self._drawn = {}
        self._program.run(functools.partial(self._on_site, row, zero), inner=self)
        self.sizes |= {name: value.numel() for name, value in self._drawn.items()}
        return {name: value for name, value in self._drawn.items() if self._is_wanted(name)}

    def _is_wanted(self, name: str) -> bool:
        return self.wanted is None or name in self.wanted

    def _pyro_sample(self, msg: Any) -> None:
        fn = msg["fn"]
        if site_is_subsample(msg) and msg["value"] is None and fn.subsample_size is not None:
            msg["value"] = self._drawn[msg["name"]] = fn.sample()

    def _on_site(self, row: Sites, zero: Tensor | None, site: Site) -> None:
        if site.name in self._drawn:
            raise repeated_site(site.name)
        if site.is_factor:
            return
        if site.is_latent and site.name in row:
            site.value = self._adopt(site, row[site.name])
        elif not site.is_deterministic:
            site.value = self._sample(site, zero)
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
            is_kept = site.name in self.wide and dtype.is_floating_point
            self._dtypes[site.name] = value.dtype if is_kept else dtype
        return value.to(self._dtypes[site.name], copy=True)

    def _sample(self, site: Site, zero: Tensor | None) -> Tensor:
        fn, data = site.fn, None if site.is_latent else torch.as_tensor(site.value)
        try:
            if data is not None:
                data_batch = data.shape[: max(data.dim() - len(fn.event_shape), 0)]
                batch_shape = torch.broadcast_shapes(fn.batch_shape, data_batch)
                fn = fn if batch_shape == fn.batch_shape else fn.expand(batch_shape)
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


def _in_batches(forward: _Forward, rows: Sites, count: int) -> Sites | None:
    first = {name: value[0] for name, value in rows.items()}
    forward.draw(first)  # learns sizes and dtypes
    if count <= 2 * REPLAYS or not draws_only_from_torch(lambda: forward.draw(first)):
        return None
    chunk = max(_ELEMENTS_PER_CHUNK // max(sum(forward.sizes.values()), 1), 1)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about operators that vmap has to loop over
            batched = torch.vmap(forward.draw, randomness="different", chunk_size=chunk)
            return {name: x.contiguous() for name, x in batched(rows, torch.zeros(count)).items()}
    except Exception:  # a branch, NumPy, a write in place; a real fault recurs in the loop
        return None


def _one_by_one(forward: _Forward, rows: Sites, count: int) -> Sites:
    runs = [forward.draw({name: x[row] for name, x in rows.items()}) for row in range(count)]
    names = dict.fromkeys(name for run in runs for name in run)
    return {name: stack_ragged([run.get(name) for run in runs]) for name in names}
