"""LLVM IR to machine code for this processor."""

from __future__ import annotations

import weakref

import llvmlite.binding as llvm

from .stack import ENTRY

# Careful code generation takes more than linear time, so the longest programs go without.
_MAX_OPTIMISED_LINES = 30_000


class MachineCode:
    """The machine code of one LLVM function, which lives as long as this object does.

    Python calls ``entry``, which changes stacks. Other native code calls ``address``.
    """

    def __init__(self, text: str) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(),
            features=llvm.get_host_cpu_features().flatten(),
            opt=1 if text.count("\n") <= _MAX_OPTIMISED_LINES else 0,
            jit=True,
        )
        context = llvm.create_context()
        module = llvm.parse_assembly(text + ENTRY, context)
        module.verify()
        engine = llvm.create_mcjit_compiler(module, target)
        # The cycle collector would free the two in any order, and the wrong one crashes.
        weakref.finalize(self, _free, engine, context).atexit = False
        engine.finalize_object()
        self.address: int = engine.get_function_address("run")
        self.entry: int = engine.get_function_address("enter")


def _free(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()
    context.close()
