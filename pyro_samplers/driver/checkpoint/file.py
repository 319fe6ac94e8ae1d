"""Writes a pytree of tensors and plain values atomically, and reads it back if it is intact."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .migration import from_format_1

FORMAT = "pyro_samplers checkpoint"
VERSION = 2  # raise it only with a migration from the last
# What it takes to read the site names of files that were written without ``plain``.
_NUMPY_STRINGS: list[Any] = [np.str_().__reduce__()[0], np.dtype, np.dtypes.StrDType]


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another run. The file is left as it was."""

    @classmethod
    def at(cls, path: Path, fault: str) -> CheckpointError:
        return cls(f"Cannot continue from {path}: {fault}. To start afresh, give another path.")


def write(path: Path, run: dict[str, Any]) -> None:
    partial = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    run = plain(run)
    try:
        with partial.open("wb") as file:
            torch.save(
                {"format": FORMAT, "version": VERSION, "sha256": digest(run), "run": run}, file
            )
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, torch.serialization.safe_globals(_NUMPY_STRINGS):
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # of many types, and torch's advice to trust the file would mislead
            raise CheckpointError.at(path, "it is damaged, or is not a checkpoint") from None
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise CheckpointError.at(path, "it is not a checkpoint of pyro_samplers")
    if (version := contents.get("version")) not in range(1, VERSION + 1):
        raise CheckpointError.at(
            path, f"it has format version {version}, which needs a newer release of pyro_samplers"
        )
    if "run" not in contents or digest(contents["run"]) != contents.get("sha256"):
        raise CheckpointError.at(path, "it is damaged, as its checksum shows")
    run = plain(contents["run"])
    return from_format_1(run) if version == 1 else run


def plain(pytree: Any) -> Any:
    """A pytree without subclasses of plain types, such as NumPy's, which ``read`` refuses."""
    if isinstance(pytree, Mapping):
        return {plain(key): plain(item) for key, item in pytree.items()}
    if isinstance(pytree, list | tuple):
        return (list if isinstance(pytree, list) else tuple)(map(plain, pytree))
    if isinstance(pytree, np.generic):
        return pytree.item()
    if isinstance(pytree, str):
        return str.__str__(pytree)
    if isinstance(pytree, int | float) and not isinstance(pytree, bool):
        return int(pytree) if isinstance(pytree, int) else float(pytree)
    return pytree


def is_plain(pytree: Any) -> bool:
    if isinstance(pytree, dict):
        return is_plain(list(pytree.items()))
    if isinstance(pytree, list | tuple):
        return all(map(is_plain, pytree))
    return pytree is None or isinstance(pytree, int | float | str | torch.Tensor)


def digest(pytree: Any) -> str:
    """A hash of the arrays and plain values in dicts and lists. Other objects count for nothing."""
    sha = hashlib.sha256()
    for piece in _pieces(pytree):
        sha.update(piece)
    return sha.hexdigest()


def _pieces(pytree: Any) -> Iterator[Any]:
    if isinstance(pytree, Mapping):
        yield from _pieces([[key, pytree[key]] for key in sorted(pytree, key=str)])
    elif isinstance(pytree, list | tuple):
        yield f"[{len(pytree)}".encode()
        for item in pytree:
            yield from _pieces(item)
    elif torch.is_tensor(pytree) and pytree.layout != torch.strided:
        entries = pytree.detach().to_sparse_coo().coalesce()
        yield from _pieces([entries.indices(), entries.values()])
    elif torch.is_tensor(pytree) and pytree.dtype == torch.bfloat16:  # which NumPy lacks
        yield from _pieces(pytree.float())
    elif hasattr(pytree, "__array__") and not isinstance(pytree, type):
        array = pytree.numpy(force=True) if torch.is_tensor(pytree) else np.asarray(pytree)
        yield f"{array.dtype.str}{array.shape}".encode()
        yield from _pieces(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif pytree is None or isinstance(pytree, int | float | str):
        yield f"{pytree!r},".encode()
