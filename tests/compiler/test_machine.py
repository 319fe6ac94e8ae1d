"""The life of machine code."""

import gc

from llvmlite.binding import ContextRef, ExecutionEngine

from pyro_samplers.compiler.machine import MachineCode


def test_code_in_a_reference_cycle_is_freed_before_its_context(monkeypatch):
    """The other order frees the module twice, which may crash the interpreter."""
    gc.collect()
    freed = []
    for kind in ExecutionEngine, ContextRef:
        monkeypatch.setattr(kind, "_dispose", lambda self: freed.append(type(self)))
    cycle = [MachineCode("define void @run() { ret void }")]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert freed == [ExecutionEngine, ContextRef]
