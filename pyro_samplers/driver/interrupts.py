"""Ctrl-C while threads are at work.

Python raises ``KeyboardInterrupt`` wherever the main thread happens to be. Inside a thread pool
that can leave a lock taken, and inside a finaliser or a collector's callback it is swallowed.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class CtrlC:
    def __init__(self) -> None:
        self._is_pressed = self._is_held = False

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Remember each press. A program's own handler is left alone."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Raise at the end of the block, for a press in it or for one that was swallowed."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
        if self._is_pressed:
            raise KeyboardInterrupt

    def _note(self, *_: object) -> None:
        self._is_pressed = True
        if not self._is_held:
            raise KeyboardInterrupt
