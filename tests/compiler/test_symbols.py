"""Native code finds its libraries by name, or says why it cannot run."""

import llvmlite.binding as llvm
import pyro
import pyro.distributions as dist
import pytest

from pyro_samplers import Langevin
from pyro_samplers.compiler import NotCompilable, native
from pyro_samplers.compiler.runtime import cache, machine, stack, symbols
from tests.running import run


@pytest.fixture
def untested(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    resets = machine._loaded.clear, native._installation_fault.cache_clear
    for reset in resets:
        reset()
    yield
    for reset in resets:
        reset()


def test_the_self_test_passes_and_calls_each_library(untested):
    assert native._installation_fault() == ""
    ((code, _),) = machine._loaded._entries.values()
    libraries = {name.split(".")[1] for name in code._externals}
    assert libraries == {"libm", "special", "blas", "lapack", "random"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "stand_in, reason",
    [("extern.libm.sin", "a call of the C library gave"), ("extern.libm.absent", "lacks the C")],
)
def test_a_broken_library_means_torch(untested, monkeypatch, stand_in, reason):
    address = symbols.address
    monkeypatch.setattr(
        symbols, "address", lambda s: address(stand_in if s.endswith(".exp") else s)
    )
    kernel = Langevin(lambda: pyro.sample("x", dist.Normal(0.0, 1.0)))
    run(kernel, draws=2, warmup=0)
    assert kernel.backend == "torch" and reason in kernel.backend_reason


def test_a_platform_that_cannot_switch_stacks_compiles_nothing(untested, monkeypatch):
    monkeypatch.setattr(native, "CAN_SWITCH", False)
    with pytest.raises(NotCompilable, match="Windows on Arm"):
        native.require_native_code()


def test_a_large_frame_needs_no_stack_probe_on_windows():
    def assembly(attributes):
        body = "%a = alloca [9000 x i8]\nstore volatile i8 0, ptr %a\nret void"
        target = llvm.Target.from_triple("x86_64-pc-windows-msvc").create_target_machine()
        return target.emit_assembly(
            llvm.parse_assembly(f"define void @f() {attributes} {{{body}}}")
        )

    if not machine.processor()[0].startswith("x86_64"):
        pytest.skip("LLVM has only this processor's target")
    assert "chkstk" in assembly("") and "chkstk" not in assembly(stack.ATTRIBUTES)
