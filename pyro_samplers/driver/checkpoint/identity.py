"""What tells one run from another: the sites, the arguments, the settings and the log density."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...compiler import precisely
from ...kernels import Plan
from ...target import FAILED_EVALUATION, PYRO_LOCK, listed
from ...target.patches.replacements import unreplaced
from ..chains import Chains
from .file import digest, plain
from .settings import chosen_settings, given_paths, settings_of

_STARTS = 2  # the first of a file's probes, after which come the chains' positions
_RENAMED = {"NutsBlock": "NUTS"}  # kernels, by the names that earlier releases stored


def identity(chains: Chains) -> dict[str, Any]:
    kernel = chains.config.kernel
    found = _apart_from_the_kernel(chains)
    found["settings"] |= settings_of(kernel)
    return found | {"given": given_paths(kernel)}


def misfit_of_identity(stored: Mapping[str, Any], chains: Chains) -> str:
    """Say how the run differs, if it does. Settings that only one release has are passed over."""
    ours = _apart_from_the_kernel(chains)
    theirs, sites = stored["sites"], ours["sites"]
    if differing := [name for name in theirs | sites if theirs.get(name) != sites.get(name)]:
        return f"it is of another model or other data, and differs at the site {listed(differing)}"
    if stored["data"] != ours["data"]:
        return "it was made with other data, as the arguments of run differ"
    settings = ours["settings"] | chosen_settings(chains.config.kernel, stored)
    for name, value in stored["settings"].items():
        value = _RENAMED.get(value, value) if isinstance(value, str) else value
        if repr(settings.get(name, value)) != repr(value):  # so that NaN equals itself
            return f"it was made with {name}={value!r}, not {settings[name]!r}"
    return ""


def _apart_from_the_kernel(chains: Chains) -> dict[str, Any]:
    config, layout = chains.config, chains.plan.target.drawn
    settings = {
        "num_chains": len(config.starts),
        "warmup_steps": config.warmup_steps,
        "save_params": list(chains.layout.shapes),
    }
    sites = {name: list(shape) for name, shape in layout.shapes.items()}
    data = digest([config.args, config.kwargs])
    return plain({"sites": sites, "data": data, "settings": settings})


def density_probes(plan: Plan, positions: Sequence[Tensor]) -> dict[str, Any]:
    """The whole log density at a few positions, which is all that format 1 knows of it."""
    found = []
    for position in positions:
        with suppress(Exception):  # the draws of a model that has begun to fail are still saved
            found.append((position, float(plan.density(position).log_density)))
    return {
        "positions": torch.stack([plan.example, *[x for x, _ in found]])[1:].cpu(),
        "log_densities": [log_density for _, log_density in found],
        "backend": plan.backend,
    }


def misfit_of_densities(probes: Mapping[str, Any], plan: Plan) -> str:
    """Compare the log densities, loosely, since a fingerprint has been compared already."""
    positions, rounding = probes["positions"].to(plan.target.device), 1000 * _rounding(plan)
    for position, stored in zip(positions, probes["log_densities"], strict=True):
        found = float(plan.density(position).log_density)
        if not math.isclose(found, stored, rel_tol=rounding, abs_tol=rounding):
            return f"a log density that was {stored:.9g} is now {found:.9g}"
    return ""


def misfit_of_format_1(probes: Mapping[str, Any], plan: Plan) -> str:
    """Compare those of format 1, with no fingerprint and with constants in the model's dtype."""
    positions, rounding, shifts = probes["positions"].to(plan.target.device), _rounding(plan), []
    if positions.shape[1] != len(plan.example):
        return "the supports of its sites differ"
    for index, stored in enumerate(probes["log_densities"]):
        terms = _format_1_terms(plan, positions[index], probes["backend"])
        found = float(terms.sum())
        # A start may lie where the density is now known to be zero.
        if not math.isfinite(stored) or (index < _STARTS and not math.isfinite(found)):
            continue
        floor = 16 * rounding * min(1 + abs(stored), 1000)
        if not math.isclose(found, stored, rel_tol=rounding, abs_tol=floor):
            return f"a log density that was {stored:.9g} is now {found:.9g}"
        shifts.append((terms, found - stored))
    # Between two points, the rounding of constants cancels, and a change in a prior does not.
    for (here, shift), (there, other) in pairwise(shifts if probes["backend"] == "native" else []):
        sums = 1e-13 * (here.abs().sum() + there.abs().sum())  # their own rounding, in float64
        if abs(shift - other) > sums + rounding * (1000 + (here - there).abs().sum()):
            return f"the log density has changed by {shift - other:.3g} between two points"
    return ""


def _rounding(plan: Plan) -> float:
    return max(plan.compiled.precision, 1e-11)


def _format_1_terms(plan: Plan, position: Tensor, backend: str) -> Tensor:
    """The terms of the log density, rounded as that back end then did."""
    with PYRO_LOCK, unreplaced(), torch.no_grad(), suppress(*FAILED_EVALUATION):
        if backend == "native":
            return precisely(plan.target.terms, position)[1]
        return plan.target.terms(position)
    return position.new_full((1,), math.nan)
