"""The life of machine code."""

import gc

from llvmlite.binding import ContextRef, ExecutionEngine

from pyro_samplers.compiler.machine import _loaded, machine_code


def test_code_in_a_reference_cycle_is_freed_before_its_context(monkeypatch):
    """The other order frees the module twice, which may crash the interpreter."""
    code = machine_code("define void @run() { ret void }")
    _loaded.clear()
    gc.collect()
    freed = []
    for kind in ExecutionEngine, ContextRef:
        monkeypatch.setattr(kind, "_dispose", lambda self: freed.append(type(self)))
    cycle = [code]
    cycle.append(cycle)
    del cycle, code
    gc.collect()
    assert freed == [ExecutionEngine, ContextRef]
