"""Reports from the compiler to whoever waits for it, who may stop it by raising."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_local = threading.local()


@contextmanager
def reporting_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Call ``listener(stage)`` several times a second while this thread compiles."""
    outer, _local.listener = getattr(_local, "listener", None), listener
    try:
        yield
    finally:
        _local.listener = outer


def report(stage: str) -> None:
    if listener := getattr(_local, "listener", None):
        listener(stage)
