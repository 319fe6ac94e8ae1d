"""The identity of the package's own code, under which its recordings are kept between processes."""

from __future__ import annotations

import hashlib
import operator
import sys
from collections.abc import Mapping
from inspect import isroutine
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch

_PACKAGE = __name__.partition(".")[0]
_namespaces: list[tuple[Mapping[str, Any], list[Any]]] = []  # each with its first values
_torch_functions = {name: value for name, value in vars(torch).items() if isroutine(value)}
del _torch_functions["manual_seed"]  # which torch itself wraps when a decomposition imports Dynamo
_digest = hashlib.sha256(repr([sys.version, *[m.__version__ for m in (torch, np, scipy)]]).encode())


def note_sources() -> None:
    """Hash the package's files and note what its names mean, as soon as it is imported."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    for file in files:
        _digest.update(file.read_bytes())
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == _PACKAGE]
    members = [member for module in modules for member in vars(module).values()]
    classes = {c for c in members if isinstance(c, type) and c.__module__.startswith(_PACKAGE)}
    if files:
        _namespaces[:] = [(vars(x), [*vars(x).values()]) for x in (*modules, *classes)]


def release_digest() -> bytes:
    """A hash of the package's files and its libraries' versions."""
    return _digest.digest()


def sources_digest() -> bytes | None:
    """The ``release_digest``, or None while any of the package or of torch is patched."""
    is_intact = _torch_functions.items() <= vars(torch).items() and all(
        all(map(operator.is_, now.values(), then)) for now, then in _namespaces
    )
    return release_digest() if _namespaces and is_intact else None
