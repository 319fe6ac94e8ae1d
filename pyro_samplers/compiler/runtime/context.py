"""What a running function shares with Python."""

from __future__ import annotations

import ctypes

_restore_error = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(
    ("PyErr_Restore", ctypes.pythonapi)
)


class Context(ctypes.Structure):
    """The state of one call from Python, and of all that it calls.

    A loop reads ``stop``, ``failed`` and ``missed`` as one word, and ends unless that is zero.
    """

    failed: int
    _fields_ = [
        ("generator", ctypes.c_void_p),
        ("stop", ctypes.c_int32),
        ("failed", ctypes.c_int16),  # a call back has raised
        ("missed", ctypes.c_int16),  # a guard has failed
        ("bad_index", ctypes.c_int64),
        ("error", ctypes.c_void_p * 3),  # the type, value and traceback of what was raised
        ("thread_stack", ctypes.c_void_p),  # where Python left off
        ("thread_tib", ctypes.c_void_p * 3),  # what Windows knows of that stack
    ]

    def raise_failure(self) -> None:
        """Raise the exception of a call back, if there was one."""
        if self.failed:
            self.failed = self.missed = self.bad_index = 0
            _restore_error(*self.error)


def field(name: str) -> str:
    """IR that defines ``%name.at``, the address of a field of ``%context``."""
    return f"%{name}.at = getelementptr i8, ptr %context, i64 {getattr(Context, name).offset}"
