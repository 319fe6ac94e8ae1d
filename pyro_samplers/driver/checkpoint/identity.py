"""What tells one run from another: the sites, the arguments, the settings and the log density."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...kernels import Plan
from ...target import FAILED_EVALUATION, listed
from ..ensemble import Ensemble
from .file import digest, plain
from .settings import chosen_settings, given_paths, settings_of

_RENAMED = {"NutsBlock": "NUTS"}  # kernels, by the names that earlier releases stored


def identity(ensemble: Ensemble) -> dict[str, Any]:
    kernel = ensemble.recipe.kernel
    found = _apart_from_the_kernel(ensemble)
    found["settings"] |= settings_of(kernel)
    return found | {"given": given_paths(kernel)}


def misfit_of_identity(stored: Mapping[str, Any], ensemble: Ensemble) -> str:
    """Settings that only one release has are passed over."""
    ours = _apart_from_the_kernel(ensemble)
    theirs, sites = stored["sites"], ours["sites"]
    if differing := [name for name in theirs | sites if theirs.get(name) != sites.get(name)]:
        return f"it is of another model or other data, and differs at the site {listed(differing)}"
    if stored["data"] != ours["data"]:
        return "it was made with other data, as the arguments of run differ"
    settings = ours["settings"] | chosen_settings(ensemble.recipe.kernel, stored)
    for name, value in stored["settings"].items():
        value = _RENAMED.get(value, value) if isinstance(value, str) else value
        if repr(settings.get(name, value)) != repr(value):  # so that NaN equals itself
            return f"it was made with {name}={value!r}, not {settings[name]!r}"
    return ""


def _apart_from_the_kernel(ensemble: Ensemble) -> dict[str, Any]:
    recipe, layout = ensemble.recipe, ensemble.plan.target.constrained
    settings = {
        "num_chains": len(recipe.starts),
        "warmup_steps": recipe.warmup_steps,
        "save_params": list(ensemble.layout.shapes),
    }
    sites = {name: list(shape) for name, shape in layout.shapes.items()}
    data = digest([recipe.args, recipe.kwargs])
    return plain({"sites": sites, "data": data, "settings": settings})


def density_probes(plan: Plan, positions: Sequence[Tensor]) -> dict[str, Any]:
    """The whole log density at a few positions, which is all that the first files know of it."""
    found = []
    for position in positions:
        with suppress(Exception):  # the draws of a model that has begun to fail are still saved
            found.append((position, _log_density(plan, position, plan.backend)))
    return {
        "positions": torch.stack([plan.example, *[x for x, _ in found]])[1:].cpu(),
        "log_densities": [log_density for _, log_density in found],
        "backend": plan.backend,
    }


def misfit_of_densities(probes: Mapping[str, Any], plan: Plan, is_strict: bool) -> str:
    """Even native code has constants that were rounded to the model's dtype by some processor."""
    positions, precision = probes["positions"].to(plan.target.device), plan.problem.precision
    if positions.shape[1] != len(plan.example):
        return "the supports of its sites differ"
    is_strict = is_strict and probes["backend"] in ("torch", plan.backend)
    rounding, shifts = max(precision, 1e-11) * (1 if is_strict else 1000), []
    for position, stored in zip(positions, probes["log_densities"], strict=True):
        found = _log_density(plan, position, probes["backend"])
        floor = 16 * rounding * min(1 + abs(stored), 1000) if is_strict else rounding
        if not math.isclose(found, stored, rel_tol=rounding, abs_tol=floor):
            return f"a log density that was {stored:.9g} is now {found:.9g}"
        shifts += [(position, found - stored)] if math.isfinite(stored) else []
    # Between two points, the rounding of constants cancels, and a change in a prior does not.
    for (here, shift), (there, other) in pairwise(shifts):
        if is_strict and probes["backend"] == "native" and abs(shift - other) > 1000 * rounding:
            with torch.no_grad():
                moved = (plan.target.terms(here) - plan.target.terms(there)).abs().sum()
            if abs(shift - other) > rounding * moved:
                return f"the log density has changed by {shift - other:.3g} between two points"
    return ""


def _log_density(plan: Plan, position: Tensor, backend: str) -> float:
    """With the rounding of that back end, if it is at hand."""
    if backend == "native":
        return float(plan.density(position).log_density)
    with torch.no_grad(), suppress(*FAILED_EVALUATION):
        found = float(plan.target.evaluate(position).log_density)
        return found if found < math.inf else -math.inf
    return -math.inf
