"""LLVM IR to machine code for this processor, which is compiled only if no cache has it."""

from __future__ import annotations

import ctypes
import pickle
import weakref
from enum import Enum, auto
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from ..progress import report
from . import symbols
from .cache import DiskEntry, MemoryCache
from .context import Context
from .stack import ENTRY

# Careful code generation takes more than linear time, so the longest functions go without.
_MAX_OPTIMISED_LINES = 30_000
_ENGINE_BYTES = 2**19  # generous, so that the caches hold a few hundred functions at most
# The type of ``stack.ENTRY``. A call releases the GIL.
_ADDRESS = ctypes.c_void_p
_Entry = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, ctypes.POINTER(Context), _ADDRESS, _ADDRESS)

_loaded: MemoryCache[MachineCode] = MemoryCache(2**26)


class Effort(Enum):
    """How much LLVM optimises."""

    LEAST = auto()  #: not at all, in two fifths of the time
    #: Without loop strength reduction, which takes a fifth of the time for 2% at most.
    LESS = auto()
    FULL = auto()


class MachineCode:
    """Object files in executable memory, where they stay as long as this object lives.

    Python calls ``enter``, which changes stacks. Other native code calls ``address``.
    """

    def __init__(self, files: list[bytes], externals: list[str]) -> None:
        self._files, self._externals = files, externals
        self.nbytes = 3 * sum(map(len, files)) + _ENGINE_BYTES
        target, context = _target_machine(0), llvm.create_context()
        for name in externals:
            llvm.add_symbol(name, symbols.address(name))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), target)
        # The cycle collector would free the two in any order, and the wrong one crashes.
        weakref.finalize(self, _free, engine, context).atexit = False
        for file in files:
            engine.add_object_file(llvm.ObjectFileRef.from_data(file))
        engine.finalize_object()
        self.address: int = engine.get_function_address("run")
        self.enter = _Entry(engine.get_function_address("enter"))

    def __reduce__(self) -> tuple[Any, ...]:
        return MachineCode, (self._files, self._externals)


def machine_code(main: str, *parts: str, effort: Effort = Effort.FULL) -> MachineCode:
    """The machine code of modules of IR with no data or addresses. The first defines ``run``."""
    modules = main + ENTRY, *parts
    entry = DiskEntry("object", "\0".join([repr((processor(), effort)), *modules]).encode())
    code = _loaded.get(entry.digest)
    if code is None:
        content = entry.read()
        if content is None:
            entry.write(content := pickle.dumps([_object_file(x, effort) for x in modules]))
        code = MachineCode(pickle.loads(content), symbols.named_in("\n".join(modules)))
        _loaded.put(entry.digest, code, code.nbytes)
    return code


@cache
def processor() -> tuple[Any, ...]:
    """All that machine code depends on beside its IR: the target, and the version of LLVM."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = llvm.get_process_triple(), llvm.get_host_cpu_name()
    return (
        *host,
        llvm.get_host_cpu_features().flatten(),
        llvm.llvm_version_info,
        llvmlite.__version__,
    )


def _target_machine(level: int) -> llvm.TargetMachine:
    triple, cpu, features, *_ = processor()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, level, jit=True)


_shared_target_machine = cache(_target_machine)  # an engine takes one for its own


def _object_file(text: str, effort: Effort) -> bytes:
    report("generating code")
    is_optimised = effort is not Effort.LEAST and text.count("\n") <= _MAX_OPTIMISED_LINES
    target = _shared_target_machine(int(is_optimised))
    text = "".join([*[f"declare void @{name}()\n" for name in symbols.named_in(text)], text])
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        llvm.set_option("", f"-disable-lsr={int(effort is not Effort.FULL)}")
        try:
            return target.emit_object(module)
        finally:
            llvm.set_option("", "-disable-lsr=0")  # as Numba shares these options


def _free(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()
    context.close()
