"""A coroutine made of a thread, so that warm-up can be paused without being written twice."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch

_CLOSE = object()


class _Closed(BaseException):
    """Unwinds work that is no longer wanted."""


class Relay:
    """The work runs only while its owner waits in ``resume``, so the order of events is fixed."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._device = torch.get_default_device()  # which is set for each thread
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)

    def ask(self, *request: Any) -> Any:
        """From within the work: pause until the owner answers."""
        self._requests.put(request)
        if (answer := self._answers.get()) is _CLOSE:
            raise _Closed
        return answer

    def resume(self, answer: Any) -> tuple[Any, ...] | None:
        """Run to the next request, or to the end for None. The first answer is ignored."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._answers.put(answer)
        request = self._requests.get()
        if isinstance(request, BaseException):
            raise request
        return request

    def close(self) -> None:
        if self._thread.is_alive():
            self._answers.put(_CLOSE)
            self._thread.join()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            if self._device.type != "cpu":
                torch.set_default_device(self._device)
            work()
            self._requests.put(None)
        except BaseException as error:
            self._requests.put(error)
