"""Addresses of the C functions that native code calls: the C library's, SciPy's and NumPy's."""

from __future__ import annotations

import ctypes
import importlib
from functools import cache

import numpy as np

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _exported(library: str | None, name: str) -> int:
    return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0


def _from_cython(module: str, name: str) -> int:
    capsule = importlib.import_module(module).__pyx_capi__[name]
    return _capsule_pointer(capsule, _capsule_name(capsule))


@cache
def libm(name: str) -> int:
    return _exported(None, name)  # the interpreter has it loaded


@cache
def special(name: str) -> int:
    """SciPy's real version of a special function, which may be one of several fused types."""
    module = "scipy.special.cython_special"
    for symbol, capsule in importlib.import_module(module).__pyx_capi__.items():
        plain = symbol.removeprefix("__pyx_fuse_").lstrip("0123456789_")
        signature = _capsule_name(capsule).decode().replace("int __pyx_skip_dispatch", "")
        if plain == name and not signature.replace("double", "").strip("(), "):
            return _from_cython(module, symbol)
    raise KeyError(name)


@cache
def blas(name: str) -> int:
    return _from_cython("scipy.linalg.cython_blas", name)


@cache
def lapack(name: str) -> int:
    return _from_cython("scipy.linalg.cython_lapack", name)


@cache
def numpy_random(name: str) -> int:
    return _exported(np.random._generator.__file__, f"random_{name}")  # type: ignore[attr-defined]
