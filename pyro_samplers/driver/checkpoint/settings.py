"""A kernel's options as plain values, and which of them are the user's choice.

Only those tell runs apart, so that a change to one of our defaults refuses no file.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.distributions import Distribution

from ...kernels import Kernel
from ...options import Configured, given_options
from .file import plain

_NOT_SETTINGS = {"backend", "backend_reason", "requested_backend", "given_params"}
_NOT_SETTINGS |= {"model", "potential_fn", "transforms", "given_transforms"}
_STORED_AS = {"given_step_size": "step_size"}
_LARGEST_ARRAY = 64

#: Files of format 1 do not list what was given. These were the defaults then, if not None.
_FORMAT_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "Langevin": {"adapt_step_size": True, "adapt_mass_matrix": True, "target_accept_prob": 0.85},
    "SIR": {"proposal": "Fitted", "num_candidates": 4},
    "Gibbs": {"scan": "fixed"},
    "SGLD": {"control_variates": True, "adapt_mass_matrix": True},
    "Rejection": {"thinning": 1},
    "CrankNicolson": {"df": 3.0},
    "IntegerWalk": {"window": 3},
    "Independent": {"unconstrained": False},
    "Mixture": {"tailored": False},
}

#: Says whether to include an attribute, given its owner, the owner's path and its name.
Filter = Callable[[Any, str, str], bool]


def settings_of(kernel: Kernel, wanted: Filter = lambda *_: True) -> dict[str, Any]:
    """The plain values among a kernel's options and among those of its parts, by path."""
    return plain(dict(_settings("kernel", kernel, wanted)))


def given_paths(kernel: Kernel) -> list[str]:
    paths = []

    def note(owner: Any, path: str, name: str) -> bool:
        if is_given := _is_given(owner, name):
            paths.append(f"{path}.{name}")
        return is_given

    settings_of(kernel, note)
    return paths


def chosen_settings(kernel: Kernel, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user gave, either now or for the ``stored`` identity."""

    def wanted(owner: Any, path: str, name: str) -> bool:
        if _is_given(owner, name):
            return True
        if "given" in stored:
            return f"{path}.{name}" in stored["given"]
        return name in _our_options(owner) and _was_given(stored["settings"], owner, path, name)

    return settings_of(kernel, wanted)


def _is_given(owner: Any, name: str) -> bool:
    """Whether an attribute is the user's, and not our default or a trait derived from options."""
    if not isinstance(owner, Configured) or name in given_options(owner):
        return True
    is_trait = any(name in vars(base) for base in _our_classes(owner))
    return not is_trait and name not in _our_options(owner)


def _our_classes(owner: Any) -> list[type]:
    return [base for base in type(owner).__mro__ if base.__module__.startswith("pyro_samplers.")]


def _our_options(owner: Any) -> set[str]:
    makers = [vars(base)["__init__"] for base in _our_classes(owner) if "__init__" in vars(base)]
    return {name for maker in makers for name in inspect.signature(maker).parameters}


def _was_given(settings: Mapping[str, Any], owner: Any, path: str, name: str) -> bool:
    """Whether a file of format 1 holds anything but the default of its day."""
    own = {key.removeprefix(f"{path}."): value for key, value in settings.items()}
    kinds = [base.__name__ for base in _our_classes(owner)]
    defaults = {key: x for kind in kinds for key, x in _FORMAT_1_DEFAULTS.get(kind, {}).items()}
    if own.get("num_steps") == 1:
        defaults["target_accept_prob"] = 0.6
    if "SGLD" in kinds and own.get("step_size"):
        defaults["adapt_mass_matrix"] = False
    if "SIR" in kinds and own.get("local_moves") == 0:  # which a given proposal implied
        defaults |= {"local_moves": 0, "proposal": None}
    if "MetropolisHastings" in kinds and own.get("proposal.tailored"):
        defaults["proposal"] = "Mixture"
    return bool(settings.get(f"len({path}.{name})")) or own.get(name) != defaults.get(name)


def _settings(path: str, value: Any, wanted: Filter) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Configured | Distribution):
        yield path, type(value).__name__
        for name, item in vars(value).items():
            name = _STORED_AS.get(name, name)
            if not name.startswith("_") and name not in _NOT_SETTINGS and wanted(value, path, name):
                yield from _settings(f"{path}.{name}", item, wanted)
    elif isinstance(value, Mapping | list | tuple):
        items = dict(value if isinstance(value, Mapping) else enumerate(value))
        yield f"len({path})", len(items)
        for key, item in items.items():
            yield from _settings(f"{path}[{plain(key)!r}]", item, wanted)
    elif hasattr(value, "tolist"):
        if math.prod(value.shape) <= _LARGEST_ARRAY:
            yield path, value.tolist()
    elif value is None or isinstance(value, int | float | str):
        yield path, value
