"""Caches of compiled code, on disk and in memory. Each is bounded in bytes.

A file is named by one hash of its key, enciphered by a second and checked by a third. So it tells
nothing to a reader who lacks the key, not even the branches that a model took on its data.
"""

from __future__ import annotations

import hashlib
import hmac
import os
import tempfile
import threading
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from platformdirs import user_cache_path

Value = TypeVar("Value")

FOLDER_VARIABLE = "PYRO_SAMPLERS_CACHE"
MAX_DISK_BYTES = 2**28
MAX_FILES = 1000
_SLACK = 0.02  # the share of a bound that is written between two trims, on average
_NONCE_BYTES, _CHECK_BYTES = 16, 32
_UNUSABLE = OSError, RuntimeError  # the second is for a user with no home


def folder() -> Path:
    given = os.environ.get(FOLDER_VARIABLE)
    return Path(os.path.expanduser(given)) if given else user_cache_path("pyro_samplers", False)


class DiskEntry:
    """The place on disk for what a key determines. A failure to read or write is only a miss."""

    def __init__(self, kind: str, key: bytes) -> None:
        self.digest = hashlib.sha256(key).digest()
        self._name = f"{hashlib.sha256(self.digest).hexdigest()}.{kind}.compiled"

    def read(self) -> bytes | None:
        """The content, if it is whole and nobody but this user can have written it."""
        try:
            with open(path := folder() / self._name, "rb") as file:
                status, check, stored = (
                    os.fstat(file.fileno()),
                    file.read(_CHECK_BYTES),
                    file.read(),
                )
        except _UNUSABLE:
            return None
        is_foreign = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o22)
        if is_foreign or check != hmac.digest(self.digest, stored, "sha256"):
            return None
        with suppress(OSError):
            os.utime(path)
        return self._ciphered(stored[:_NONCE_BYTES], stored[_NONCE_BYTES:])

    def write(self, content: bytes) -> None:
        """Replace the content in one step, so that no reader sees a part of it."""
        nonce = os.urandom(_NONCE_BYTES)
        stored = nonce + self._ciphered(nonce, content)
        with suppress(*_UNUSABLE):
            (place := folder()).mkdir(0o700, parents=True, exist_ok=True)
            try:
                handle, partial = tempfile.mkstemp(".partial.compiled", dir=place)
                with open(handle, "wb") as file:
                    file.write(hmac.digest(self.digest, stored, "sha256") + stored)
                os.replace(partial, place / self._name)
            finally:
                # Listing a full folder takes as long as compiling a small function.
                if nonce[0] / 256 < max(len(stored) / MAX_DISK_BYTES, 1 / MAX_FILES) / _SLACK:
                    _trim(place)

    def _ciphered(self, nonce: bytes, content: bytes) -> bytes:
        pad = hashlib.shake_256(self.digest + nonce).digest(len(content))
        return (np.frombuffer(content, np.uint8) ^ np.frombuffer(pad, np.uint8)).tobytes()


def _trim(place: Path) -> None:
    """Delete the files that were used longest ago, until the rest are within the bounds."""
    files, total = [], 0
    for entry in list(os.scandir(place)):
        with suppress(OSError):  # another process may be trimming too
            if entry.name.endswith(".compiled"):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for rank, (_, size, path) in enumerate(sorted(files, reverse=True)):
        total += size
        if total > MAX_DISK_BYTES or rank >= MAX_FILES:
            with suppress(OSError):
                os.unlink(path)


class MemoryCache(Generic[Value]):
    """The values that were used last, up to a total size."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: dict[Hashable, tuple[Value, int]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            self._entries[key] = entry
            return entry[0]

    def put(self, key: Hashable, value: Value, size: int) -> bool:
        """Add a value, and say whether any had to go, which may be this one."""
        with self._lock:
            if size > self.max_bytes:
                return True
            self._entries[key] = value, size
            sizes = [size for _, size in self._entries.values()]
            excess = sum(sizes) - self.max_bytes
            for size in sizes:
                if excess > 0:
                    del self._entries[next(iter(self._entries))]
                    excess -= size
            return len(self._entries) < len(sizes)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
