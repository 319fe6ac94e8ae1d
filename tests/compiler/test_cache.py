"""Code is compiled once for any data and any process, and the caches keep to their bounds."""

import gc
import os
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pyro_samplers.compiler import (
    NotCompilable,
    Stream,
    compile_function,
    native,
    run_compiled,
    sources,
)
from pyro_samplers.compiler.runtime import cache, machine
from pyro_samplers.compiler.runtime.cache import DiskEntry, MemoryCache
from pyro_samplers.transitions import state

from .agreement import assert_same, normals, with_gradients


def forget():
    """Leave in memory what a new process has."""
    machine._loaded.clear()
    native._by_tape.clear()
    native._confirmed.clear()
    native._slots.cache_clear()
    native._signature_slot.cache_clear()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    native._installation_fault()
    forget()
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "code"))
    return tmp_path / "code"


@pytest.fixture
def compiled(monkeypatch):
    """The texts that LLVM compiles."""
    texts, compile_ = [], machine._object_file
    monkeypatch.setattr(machine, "_object_file", lambda *a: texts.append(a[0]) or compile_(*a))
    return texts


def regression(seed):
    x, y, few = normals(200, 3, seed=seed), normals(200, seed=seed + 1), normals(3, seed=seed + 2)
    group = torch.randperm(200, generator=torch.Generator().manual_seed(seed)) % 3

    @with_gradients
    def function(b):
        rate = (x @ b + b[group]).exp()
        return (y - x @ b).square().sum() + (rate * y).sum() + (few * b).sum() * float(y[0])

    return function


def check(function):
    assert_same(compile_function(function, (normals(3),))(normals(3)), function(normals(3)))


def test_new_data_and_a_new_process_compile_nothing(compiled):
    for seed in 10, 20, 30:
        check(regression(seed))
        forget()
    assert len(compiled) == 1


def test_a_branch_on_data_is_honoured():
    for y in normals(3).abs(), -normals(3).abs():
        check(lambda b, y=y: (b * y).sin() if y[0] > 0 else (b * y).cos())


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:99] + b[:-99]])
def test_a_damaged_entry_is_rebuilt(folder, compiled, damage):
    check(regression(1))
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    for _ in range(2):
        forget()
        check(regression(1))
    assert len(compiled) == 2


def test_another_processor_has_its_own_entry(compiled, monkeypatch):
    check(regression(1))
    forget()
    other = (*machine.processor()[:-1], "another version")
    monkeypatch.setattr(machine, "processor", lambda: other)
    check(regression(1))
    assert len(compiled) == 2


def test_a_folder_that_cannot_be_written_costs_only_time(folder, compiled):
    folder.write_text("a file in its place")
    check(regression(1))
    check(regression(5))
    assert len(compiled) == 1


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")
def test_entries_are_private(folder):
    entry = DiskEntry("object", b"key")
    entry.write(b"content")
    (file,) = folder.iterdir()
    assert not (folder.stat().st_mode | file.stat().st_mode) & 0o77
    assert entry.read() == b"content" and b"content" not in file.read_bytes()
    file.chmod(0o666)
    assert entry.read() is None


def test_the_entries_used_longest_ago_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_DISK_BYTES", 3500)
    entries = [DiskEntry("object", bytes([n])) for n in range(4)]
    for age, entry in enumerate(entries[:3]):
        entry.write(bytes(1000))
        os.utime(folder / entry._name, (age, age))
    (folder / "notes.txt").write_bytes(bytes(5000))
    entries[0].read()
    entries[3].write(bytes(1000))
    assert [entry.read() is not None for entry in entries] == [True, False, True, True]
    assert (folder / "notes.txt").exists()


def test_an_expression_of_values_in_memory_is_computed_once(compiled):
    def twice(x, w):
        return tuple((torch.cat([x, x * x]) @ w).sum().exp() for _ in range(2))

    args = normals(6) / 9, normals(12, 20)
    assert_same(compile_function(twice, args)(*args), twice(*args))
    assert compiled[0].count("libm.exp") == 1


def test_the_number_of_files_stays_near_its_bound(folder, monkeypatch):
    """Half of the writes trim here, so 40 in a row do not with a chance of 1e-12."""
    monkeypatch.setattr(cache, "MAX_FILES", 100)
    for number in range(200):
        DiskEntry("object", bytes([number])).write(b"")
    assert 100 <= len(list(folder.iterdir())) < 140


def test_a_reader_among_writers_gets_a_whole_entry():
    entry, contents = DiskEntry("object", b"key"), [bytes([n]) * 10**5 for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda content: entry.write(content) or entry.read(), contents))
    assert set(found) <= set(contents)


def test_the_packages_functions_are_loaded_unrecorded_unless_it_is_patched(monkeypatch):
    recorded, record = [], native.record_nested
    monkeypatch.setattr(native, "record_nested", lambda *a: recorded.append(a) or record(*a))
    monkeypatch.setattr(sources, "_namespaces", [(vars(state), [*vars(state).values()])])

    def call():
        forget()
        return run_compiled(native.self_test.calls, native.self_test.example(), stream=Stream(0))

    assert_same(call(), call())
    assert len(recorded) == 1
    monkeypatch.setattr(state, "ONE", torch.tensor(2.0))
    call()
    assert len(recorded) == 2


def test_a_run_leaves_the_package_unpatched():
    check(regression(1))
    assert sources.sources_digest()


def test_data_beyond_the_bound_are_let_go(monkeypatch):
    monkeypatch.setattr(native, "_by_tape", MemoryCache(2**22))
    monkeypatch.setattr(native, "_is_fixed", lambda static: True)
    alive = []
    for seed in range(6):
        y, b = normals(2**16, seed=seed), normals(1)[0]
        inner = compile_function(lambda b, y=y: (b * y).sin().sum(), (b,))
        run_compiled(lambda f, b: f(b), inner, b, stream=Stream(0))
        alive.append(weakref.ref(inner))
    gc.collect()
    assert [bool(ref()) for ref in alive] == [False] * 4 + [True] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("loss", [torch.square, torch.tanh])
def test_translating_copies_long_data_once(dtype, loss):
    x = normals(400_000, 13).to(dtype)
    function = with_gradients(lambda b: loss(x @ b.to(dtype) - 1).sum())
    tape = native.record_nested(function, (normals(13),)).tape
    tracemalloc.start()
    try:
        code = native.Code(tape)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * x.nbytes
    finally:
        tracemalloc.stop()
    exact = with_gradients(lambda b: loss(x.double() @ b - 1).sum())(normals(13))
    found = native.Native(code, (tuple, torch.Tensor, torch.Tensor), ())(normals(13))
    assert torch.allclose(found[1], exact[1], rtol=1e-6)


def test_a_verified_function_is_confirmed_once_for_all_data_and_another_is_not_spared(monkeypatch):
    confirmed, confirm, b = [], native._confirm, normals(3)
    monkeypatch.setattr(native, "_confirm", lambda *a: confirmed.append(a) or confirm(*a))
    for y in normals(3, 3):
        found = compile_function(lambda b, y=y: b * y, (b,), is_verified=True)
        assert_same(found(b), b * y)
    assert len(confirmed) == 2
    with pytest.raises(NotCompilable, match="changes from call to call"):
        compile_function(lambda b: b * torch.from_numpy(np.random.rand(3)), (b,), is_verified=True)


def test_a_user_with_no_home_has_no_cache(monkeypatch):
    def fail(*args):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv(cache.FOLDER_VARIABLE)
    monkeypatch.setattr(cache, "user_cache_path", fail)
    check(regression(1))
