"""What tells one run from another: the model, its data and the settings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ...kernels import Kernel, Plan
from ...proposals import BaseProposal
from ...target import listed
from ..ensemble import Ensemble
from .file import digest, plain

_NOT_SETTINGS = {"backend", "backend_reason", "given_params", "transforms", "model", "potential_fn"}
_LARGEST_ARRAY = 64
_RENAMED = {"NutsBlock": "NUTS"}  # kernels, by the names that earlier releases stored


def identity(ensemble: Ensemble) -> dict[str, Any]:
    recipe, target = ensemble.recipe, ensemble.plan.target
    return {
        "sites": {name: list(shape) for name, shape in target.constrained.shapes.items()},
        "data": digest([recipe.args, recipe.kwargs]),
        "settings": {
            "num_chains": len(recipe.starts),
            "warmup_steps": recipe.warmup_steps,
            "save_params": list(ensemble.layout.shapes),
            **dict(_settings("kernel", recipe.kernel)),
        },
    }


def misfit_of_identity(stored: Mapping[str, Any], ensemble: Ensemble) -> str:
    """Settings that only one release has are passed over."""
    ours = plain(identity(ensemble))
    theirs, sites = stored["sites"], ours["sites"]
    if differing := [name for name in theirs | sites if theirs.get(name) != sites.get(name)]:
        return f"it is of another model or other data, and differs at the site {listed(differing)}"
    if stored["data"] != ours["data"]:
        return "it was made with other data, as the arguments of run differ"
    for name, value in stored["settings"].items():
        value = _RENAMED.get(value, value) if isinstance(value, str) else value
        if repr(ours["settings"].get(name, value)) != repr(value):  # so that NaN equals itself
            return f"it was made with {name}={value!r}, not {ours['settings'][name]!r}"
    return ""


def density_probes(plan: Plan, positions: Sequence[Tensor]) -> dict[str, Any]:
    """They tell models apart by what they compute, including data that are not arguments."""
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
    positions, precision = probes["positions"].to(plan.target.device), plan.problem.precision
    if positions.shape[1] != len(plan.example):
        return "the supports of its sites differ"
    # Rounding differs between processors, and more between back ends.
    tolerance = 1e-10 + (16 if probes["backend"] == plan.backend else 1000) * precision
    for position, stored in zip(positions, probes["log_densities"], strict=True):
        found = float(plan.density(position).log_density)
        if not math.isclose(found, stored, rel_tol=tolerance, abs_tol=tolerance):
            return f"a log density that was {stored:.9g} is now {found:.9g}"
    return ""


def _settings(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The plain values among a kernel's options, and among those of its parts."""
    if isinstance(value, Kernel | BaseProposal | Distribution):
        yield path, type(value).__name__
        for name, item in vars(value).items():
            if not name.startswith("_") and name not in _NOT_SETTINGS:
                yield from _settings(f"{path}.{name}", item)
    elif isinstance(value, Mapping | list | tuple):
        items = dict(value if isinstance(value, Mapping) else enumerate(value))
        yield f"len({path})", len(items)
        for key, item in items.items():
            yield from _settings(f"{path}[{key!r}]", item)
    elif hasattr(value, "tolist"):
        if math.prod(value.shape) <= _LARGEST_ARRAY:
            yield path, value.tolist()
    elif value is None or type(value) in (bool, int, float, str):
        yield path, value
