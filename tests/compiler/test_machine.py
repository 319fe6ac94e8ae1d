"""The life of machine code."""

import gc
from functools import partial

import torch
from llvmlite.binding import ContextRef, ExecutionEngine

from pyro_samplers.compiler import compile_function, mark_cold, repeat
from pyro_samplers.compiler.runtime.machine import _loaded, machine_code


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


def test_cold_code_is_compiled_apart_and_computes_the_same():
    def function(x, is_cold):
        if is_cold:
            mark_cold()
        return repeat(3, lambda y: y.sin() * y.square().sum().sqrt(), x)

    x = torch.linspace(-1, 2, 21, dtype=torch.float64)
    hot, cold = (compile_function(partial(function, is_cold=flag), (x,)) for flag in (False, True))
    assert hot._code.machine._files != cold._code.machine._files
    torch.testing.assert_close(cold(x), function(x, is_cold=True))
