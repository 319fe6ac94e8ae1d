"""Tells models apart by what each of their sites computes, at points near and far.

The model runs as plain Pyro would run it, so neither a back end nor our release has a say. Each
site is compared by itself, since a change in a prior would drown in the total of a million rows.
"""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from ...chains.runner import one_blas_thread
from ...kernels import Plan
from ...target import FAILED_EVALUATION, isolated, listed
from ...target.program import Program
from ...target.site import Site
from .constants import arithmetic, constants_of
from .file import digest

_NEAR = (0.3, 1.0)  # distances from the example, on the unconstrained scale
_FAR = (3.0, 5.0, 8.0, 13.0, 20.0, 40.0, 1e2, 1e3, 1e6)
_MOST_DISCRETE_VALUES = 64
_SUMS = 16  # that stand for the terms of a site
_ROUNDINGS = 64  # by which a term may differ, even if it does not respond to rounded latents
_JITTERS = 4
_LEAST_PATIENCE = 0.2  # in seconds, for one far point

#: For each site, sums of its terms in one row and their sizes in another.
Sketch = dict[str, Tensor]


class Fingerprint:
    """A model's terms at some points. Where it raises none are noted, so saving still works."""

    def __init__(self, plan: Plan, is_thorough: bool = True) -> None:
        self._plan, self._record = plan, dict[str, Any](constants=None)
        with one_blas_thread():
            self._record["arithmetic"] = arithmetic(plan.target.device)
            start = time.perf_counter()
            self._record["near"] = self._probes(_values(plan, _near(plan)))
            patience = _LEAST_PATIENCE + 10 * (time.perf_counter() - start)
            self._record["far"] = self._far_probes(patience) if is_thorough else []
            for probe in self._record["near"][:1]:
                self._record["constants"] = _constants(plan, probe["values"])

    def record(self, reached: Iterable[Tensor] = ()) -> dict[str, Any]:
        """The fingerprint as plain values, also at the values that chains have ``reached``."""
        with one_blas_thread():
            return self._record | {"near": self._record["near"] + self._probes(reached)}

    def _far_probes(self, patience: float) -> list[dict[str, Any]]:
        """Probe both tails until the model slows down, as an adaptive solver may without limit."""
        plan = self._plan
        probes = self._probes(_values(plan, _discrete(plan)))
        for position in _spread(plan, _FAR):
            start = time.perf_counter()
            probes += self._probes(_values(plan, [position]))
            if time.perf_counter() - start > patience:
                break
        return probes

    def _probes(self, points: Iterable[Tensor]) -> list[dict[str, Any]]:
        probes = []
        for values in points:
            with suppress(Exception):
                sketch = _sketch(_terms(self._plan, values))
                sizes = {name: sums.shape[1] for name, sums in sketch.items()}
                sums = torch.cat(list(sketch.values()), 1)  # each tensor in a file has a cost
                probes.append({"values": values.to("cpu", copy=True), "sites": sizes, "sums": sums})
        return probes


def misfit_of_fingerprint(stored: Mapping[str, Any], plan: Plan) -> str:
    """Say how the model differs. Under other arithmetic, far points and last digits are ignored."""
    with one_blas_thread():
        is_alike = stored["arithmetic"] == arithmetic(plan.target.device)
        for probe in stored["near"] + (stored["far"] if is_alike else []):
            if sites := _differing(plan, probe):
                return f"the log density of {listed(sites)} differs"
        theirs = stored["constants"] if is_alike else None
        ours = theirs and _constants(plan, stored["near"][0]["values"])
    if ours and ours != theirs and ours["operations"] == stored["constants"]["operations"]:
        return "a number that the model uses differs: a constant, a parameter, or data in a global"
    return ""


def _near(plan: Plan) -> list[Tensor]:
    return [plan.example, *_spread(plan, _NEAR)]


def _discrete(plan: Plan) -> list[Tensor]:
    """Positions at which every discrete coordinate goes through its values."""
    lattices = {name: kind for name, kind in plan.target.discrete.items() if kind.row == 1}
    sizes = {name: kind.size or _MOST_DISCRETE_VALUES for name, kind in lattices.items()}
    positions, random, offsets = list[Tensor](), np.random.default_rng(0), {}
    for step in range(min(4 * max(sizes.values(), default=0), _MOST_DISCRETE_VALUES)):
        positions.append(position := plan.example.clone())
        for name, size in sizes.items():
            span = position[plan.target.unconstrained.spans[name]]
            if step % size == 0:  # so that the sites meet in other combinations
                offsets[name] = random.integers(size, size=len(span))
            span.copy_(torch.from_numpy((offsets[name] + step) % size + lattices[name].low))
    return positions


def _spread(plan: Plan, distances: Iterable[float]) -> list[Tensor]:
    random, positions = np.random.default_rng(0), []
    for distance in distances:
        size = len(plan.example)
        step = plan.example.new_tensor(random.uniform(0.5, 1, size) * random.choice([-1, 1], size))
        step = distance * step.masked_fill(plan.target.is_discrete, 0.0)
        positions += [plan.example + step, plan.example - step]
    return positions


def _values(plan: Plan, positions: Iterable[Tensor]) -> list[Tensor]:
    found = []
    for position in positions:
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found.append(plan.density(position).values)
    return [values for values in found if values.isfinite().all()]


def _constants(plan: Plan, values: Tensor) -> dict[str, str] | None:
    with suppress(Exception):
        return constants_of(lambda: _terms(plan, values))
    return None


@torch.no_grad()
def _terms(plan: Plan, values: Tensor) -> dict[str, Tensor]:
    target, posterior, terms = plan.target, plan.posterior, {}
    given = target.as_given(target.constrained.unpack(values.to(target.device, copy=True)))
    if marked := target.enumeration:  # these take other values at each point
        given |= marked.values(marked.any_indices(np.random.default_rng(int(digest(values), 16))))

    def on_site(site: Site) -> None:
        if site.is_latent:
            site.value = given[site.name]
        if site.mask is not False:
            with suppress(Exception):  # as for a masked datum that is no valid index
                terms[site.name] = _site_terms(site)

    with isolated(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overflow, far out
        if posterior.model is None:
            return {"potential_fn": torch.as_tensor(posterior.potential_fn(given))}
        Program(posterior.model, posterior.args, posterior.kwargs).run(on_site)
    return terms


def _site_terms(site: Site) -> Tensor:
    terms = site.fn.log_prob(site.value, *site.msg["args"], **site.msg["kwargs"])
    if not site.is_factor:
        with suppress(Exception):  # not every support can be checked
            terms = torch.where(site.fn.support.check(site.value), terms, -math.inf)
    return scale_and_mask(terms, site.msg["scale"], site.msg["mask"])


def _sketch(terms: Mapping[str, Tensor]) -> Sketch:
    """Sum each site's terms, with fixed weights so irregular that changes do not cancel."""
    sketch = {}
    for name, tensor in terms.items():
        flat = tensor.detach().flatten().to("cpu", torch.float64)
        flat = torch.where(flat.isfinite(), flat, -1e3)
        width = max(min(len(flat), _SUMS), 1)
        flat = torch.nn.functional.pad(flat, (0, -len(flat) % width)).reshape(-1, width)
        steps = torch.arange(len(flat), dtype=torch.float64, device="cpu")
        weights = (steps.square() % 10007).cos()[:, None]
        sketch[name] = torch.stack([(weights * flat).sum(0), (1 + flat.abs()).norm(dim=0)])
    return sketch


def _differing(plan: Plan, probe: Mapping[str, Any]) -> list[str]:
    """The sites whose terms differ by more than rounding explains."""
    values, sizes = probe["values"], probe["sites"]
    stored = dict(zip(sizes, probe["sums"].split(list(sizes.values()), 1), strict=True))
    try:
        terms = _terms(plan, values)
    except FAILED_EVALUATION:  # a factorisation that only just succeeded elsewhere
        return []
    found = _sketch(terms)
    shapes = [{name: x.shape for name, x in each.items()} for each in (stored, found)]
    if others := [name for name in stored | found if shapes[0].get(name) != shapes[1].get(name)]:
        return others
    slack = {}
    for name, (_, size) in stored.items():
        is_single = terms[name].dtype == torch.float32
        precision = max(plan.compiled.precision, torch.finfo(torch.float32).eps * is_single)
        slack[name] = _ROUNDINGS * max(precision, 1e-13) * size

    def exceeding() -> list[str]:
        return [n for n in slack if ((found[n][0] - stored[n][0]).abs() > slack[n]).any()]

    # A term that is a small difference of large ones rounds more, and shows it when latents move.
    random = np.random.default_rng(0)
    for _ in range(_JITTERS if exceeding() else 0):
        steps = values.new_tensor(random.choice([-2, -1, 1, 2], len(values)))
        for name in plan.target.discrete:
            steps[plan.target.constrained.spans[name]] = 0.0
        with suppress(Exception):
            moved = _sketch(_terms(plan, values * (1 + plan.compiled.precision * steps)))
            for name in slack:
                slack[name] = slack[name] + 4 * (moved[name][0] - found[name][0]).abs().max()
    return exceeding()
