"""The C functions that native code calls: the C library's, Python's, SciPy's and NumPy's.

The code has only their names, which get their addresses in the process that loads it.
"""

from __future__ import annotations

import ctypes
import importlib
import re
import sys
from collections.abc import Callable
from functools import cache

import numpy as np

from ..trace.tape import NotCompilable

Symbol = str  # as LLVM's text spells it

_SYMBOL = re.compile(r"@(extern\.\w+\.\w+)")
_NUMPY_RANDOM: str = np.random._generator.__file__  # type: ignore[attr-defined]
# Outside Windows, a look-up in a library goes on to those that it is linked to.
_LIBM = "ucrtbase" if sys.platform == "win32" else _NUMPY_RANDOM

#: For each library that this package defines, the function from a name to its address.
OWN_LIBRARIES: dict[str, Callable[[str], int]] = {}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def libm(name: str) -> Symbol:
    return f"@extern.libm.{name}"


def special(name: str) -> Symbol:
    return f"@extern.special.{name}"


def blas(name: str) -> Symbol:
    return f"@extern.blas.{name}"


def lapack(name: str) -> Symbol:
    return f"@extern.lapack.{name}"


def numpy_random(name: str) -> Symbol:
    return f"@extern.random.{name}"


def python(name: str) -> Symbol:
    return f"@extern.python.{name}"


def named_in(text: str) -> list[str]:
    """The symbols that some IR uses, as the linker spells them."""
    return sorted(set(_SYMBOL.findall(text)))


@cache
def address(symbol: str) -> int:
    _, library, name = symbol.split(".")
    try:
        if library in OWN_LIBRARIES:
            return OWN_LIBRARIES[library](name)
        if library == "process":
            return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0
        if library in ("blas", "lapack"):
            return _from_cython(f"scipy.linalg.cython_{library}", name)
        if library == "python":
            return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0
        if library == "special":
            return _real_special(name)
        file, name = (_LIBM, name) if library == "libm" else (_NUMPY_RANDOM, f"random_{name}")
        return ctypes.cast(ctypes.CDLL(file)[name], ctypes.c_void_p).value or 0
    except (AttributeError, ImportError, KeyError, OSError) as error:
        raise NotCompilable(f"this installation lacks the C function {name}: {error!r}") from error


@cache
def lapack_integer_bytes() -> int:
    """The width of LAPACK's integers, which is how much it overwrites to give its version."""
    version = [ctypes.c_int64(-1) for _ in range(3)]
    ctypes.CFUNCTYPE(None)(address(lapack("ilaver")[1:]))(*map(ctypes.byref, version))
    return 4 if version[0].value < 0 else 8


def _from_cython(module: str, name: str) -> int:
    capsule = importlib.import_module(module).__pyx_capi__[name]
    return _capsule_pointer(capsule, _capsule_name(capsule))


def _real_special(name: str) -> int:
    """SciPy's real version of a special function, which may be one of several fused types."""
    module = "scipy.special.cython_special"
    for symbol, capsule in importlib.import_module(module).__pyx_capi__.items():
        if symbol.removeprefix("__pyx_fuse_").lstrip("0123456789_") == name:
            signature = _capsule_name(capsule).decode().replace("int __pyx_skip_dispatch", "")
            if not signature.replace("double", "").strip("(), "):
                return _from_cython(module, symbol)
    raise KeyError(name)
