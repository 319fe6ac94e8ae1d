"""The settings of a process that a model depends on, lent to a worker for a task's duration."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import pyro
import torch

from ..target import PYRO_LOCK


class Globals:
    """Torch's default dtype and device, and Pyro's parameter store, as they are now."""

    # Tasks in one process run together if they have the same settings, and otherwise take turns.
    _change = threading.Condition()
    _in_force: list[uuid.UUID] = []  # the key of each running task
    _undo = ExitStack()

    def __init__(self) -> None:
        self._key = uuid.uuid4()
        with PYRO_LOCK:
            self._dtype, self._device = torch.get_default_dtype(), torch.get_default_device()
            self._store = pyro.get_param_store().get_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A kernel that is unpickled fills an empty store. A worker's is to stay as it was."""
        self.__dict__.update(state)
        store = pyro.get_param_store()
        for name, param in list(store.named_parameters()):
            if param is self._store["params"].get(name):
                del store[name]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The last task to leave gives the process its own settings back."""
        with self._change:
            self._change.wait_for(lambda: not self._in_force or self._key in self._in_force)
            if not self._in_force:
                self._apply()
            self._in_force.append(self._key)
        try:  # each thread has a default device of its own
            with nullcontext() if self._device == torch.get_default_device() else self._device:
                yield
        finally:
            with self._change:
                self._in_force.pop()
                if not self._in_force:
                    with PYRO_LOCK:
                        self._undo.close()
                    self._change.notify_all()

    def _apply(self) -> None:
        with PYRO_LOCK:
            self._undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            store = pyro.get_param_store()
            theirs, ours = dict(store.named_parameters()), self._store["params"]
            # The caller's own threads keep the live store, which its hook may write to.
            if theirs.keys() != ours.keys() or any(theirs[n] is not ours[n] for n in ours):
                self._undo.enter_context(store.scope(self._store.copy()))
