"""Branches are guarded and operators called back, and the results are torch's at every point."""

import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pyro.ops.tensor_utils import convolve, dct, idct

from pyro_samplers.compiler import (
    NotCompilable,
    Stream,
    WholeFunction,
    compile_function,
    compile_guarded,
    repeat,
    run_compiled,
)

from .agreement import assert_same, normals, with_gradients
from .test_graph_breaks import WAYS_OUT, BackwardInNumPy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

TABLE, EYE = normals(4), torch.eye(2, dtype=torch.float64)
SPARSE = normals(6, 6).relu().to_sparse()


def guarded(function, example):
    """The compiled function, and a list that grows with each point that is left to torch."""
    missed = []

    def fallback(*args):
        missed.append(args)
        return function(*args)

    return compile_guarded(function, (example,), fallback=fallback), missed


class InNumPy(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x, power, shift):
        InNumPy.calls += 1
        if x[0] > 50:
            raise KeyError("too large")
        ctx.slope = torch.tensor(power * np.cos(power * x.numpy()))
        return torch.tensor(np.sin(power * x.numpy()) + shift.numpy()), x.argmax()

    @staticmethod
    def backward(ctx, grad, _):
        return grad * ctx.slope, None, None


def in_numpy(*args):
    return InNumPy.apply(*args)


def with_jitter(x):
    matrix = x[:4].view(2, 2) @ x[:4].view(2, 2).T
    try:
        return torch.linalg.cholesky(matrix - 0.3 * EYE)
    except torch.linalg.LinAlgError:
        return torch.linalg.cholesky(matrix + EYE)


def halved(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def in_a_loop(x):
    return repeat(3, lambda y: y + 1 if y.sum() > -30 else y, x.detach()) * x


def symmetric(x):
    return x.view(2, 3).T @ x.view(2, 3) + torch.eye(3)


BRANCHES = {
    "if": lambda x: x.exp() if x[0] > 0 else x * x,
    "truth of a float": lambda x: x * 2 if x[0].relu() else x,
    "equal": lambda x: x * torch.equal(x[:1], x[:1].abs()),
    "allclose": lambda x: x * torch.allclose(x[0], x[1], atol=1.0),
    "int": lambda x: x * int(x[0]),
    "whole float": lambda x: x * x[0].sign().item(),
    "max": lambda x: max(x[0], x[1], x[2]) * x,
    "slice": lambda x: x[: x.argmax()].sum() + x,
    "protected index": lambda x: x * (TABLE[k] if (k := x.argmax()) < 4 else 2.0),
    "mask": lambda x: x[x > 0].square().sum(),
    "while": halved,
    "except": with_jitter,
    "in a loop": in_a_loop,
}
OPERATORS = {
    "eigh": lambda x: torch.linalg.eigvalsh(symmetric(x)),
    "svd": lambda x: torch.linalg.svdvals(x.view(2, 3)),
    "qr": lambda x: torch.linalg.qr(x.view(3, 2))[1],
    "median": lambda x: x.median() * x.cummax(0).values,
    "conv2d": lambda x: F.conv2d(x.view(1, 1, 2, 3), x[:4].view(1, 1, 2, 2), padding=1),
    "scatter_reduce": lambda x: x.scatter_reduce(0, torch.tensor([0, 2, 2]), x[3:], "amax"),
    "in place": lambda x: x.exp().clone().polygamma_(2),
    "bitwise": lambda x: ((x * 9).long() & 6) * x,
    "sparse": lambda x: torch.addmm(x[:, None], SPARSE, x[:, None]),
    "long FFT": lambda x: torch.fft.irfft(torch.fft.rfft(x, 600).square())[:9],
    "complex": lambda x: torch.fft.fft2(x.view(2, 3)).conj().exp().abs(),
    "NumPy": lambda x: in_numpy(x * 2, 3.0, TABLE[0])[0] * in_numpy(x, 1.0, TABLE[1])[1],
    "backward in NumPy": lambda x: BackwardInNumPy.apply(x),
}
NATIVE = {
    "dct": lambda x: dct(x.view(2, 3), 0) * idct(x[:3]),
    "convolve": lambda x: convolve(x, x[:3]) + convolve(x, TABLE[:3]),
    "one_hot": lambda x: F.one_hot(x.argmax(), 6) * x,
}


@pytest.mark.parametrize("name", BRANCHES | OPERATORS | NATIVE)
def test_values_and_gradients_are_torchs_and_few_points_are_left_to_it(name):
    function = with_gradients((BRANCHES | OPERATORS | NATIVE)[name])
    native, missed = guarded(function, normals(6, seed=100))
    for x in normals(40, 6):
        assert_same(native(x), function(x))
    assert len(missed) <= (6 if name in BRANCHES else 0)
    assert hasattr(native, "paths") == (name not in NATIVE)


@pytest.mark.parametrize("name", WAYS_OUT)
def test_no_way_out_of_torch_freezes_a_value(name):
    def function(z):
        return torch.as_tensor(WAYS_OUT[name](z)).sum() + z

    try:
        native, _ = guarded(function, torch.tensor(1))
    except NotCompilable:
        return
    for z in torch.arange(3):
        try:
            expected = function(z)
        except Exception as error:
            with pytest.raises(type(error)):
                native(z)
        else:
            assert_same(native(z), expected, tolerance=1e-6)


def reading_on_the_side(x):
    hidden = x * 2

    class Adding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return torch.tensor(y.numpy() + hidden.numpy())

    return Adding.apply(x)


class Holder:
    def __call__(self, x):
        self.value = x * 2
        return Reading.apply(x, self)


class Reading(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, holder):
        return torch.tensor(y.numpy() + holder.value.numpy())


REFUSED = {
    "item": lambda x: x * x[0].item(),
    "float": lambda x: x * math.exp(x[0]),
    "draws": lambda x: x + torch.randn(6) if x[0] > 0 else x - torch.randn(6),
    "a closure": reading_on_the_side,
    "an attribute": Holder(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_guard_can_hold_is_refused(name):
    with pytest.raises(NotCompilable):
        guarded(REFUSED[name], normals(6))


def test_a_path_that_is_met_often_is_compiled_after_many_rare_ones():
    native, missed = guarded(lambda x: x + int(x), torch.tensor(0.5))
    for x in [*range(1, 20), *[25] * 200]:
        assert native(torch.tensor(x + 0.5)) == 2 * x + 0.5
    assert len(native.paths) == 9 and len(missed) < 60


def test_a_call_back_follows_its_data():
    for shift in TABLE[:2]:
        function = with_gradients(lambda x, shift=shift: in_numpy(x, 2.0, shift)[0])
        assert_same(guarded(function, normals(6))[0](-normals(6)), function(-normals(6)))


@pytest.mark.skipif(torch.__version__ >= (2, 14), reason="such an apply runs no Python")
def test_an_apply_that_was_looked_up_earlier_is_called_back():
    apply = InNumPy.apply
    function = with_gradients(lambda x: apply(x, 2.0, TABLE[0])[0])
    assert_same(guarded(function, normals(6))[0](-normals(6)), function(-normals(6)))


def test_the_backward_pass_does_not_repeat_the_forward_one():
    native, _ = guarded(with_gradients(lambda x: in_numpy(x, 2.0, TABLE[0])[0]), normals(6))
    before = InNumPy.calls
    native(normals(6, seed=1))
    assert InNumPy.calls == before + 1


def test_a_guard_keeps_bad_input_from_a_call_back():
    native, _ = guarded(lambda x: in_numpy(x, 2.0, TABLE[0])[0] if x[0] < 9 else x, normals(6))
    before = InNumPy.calls
    native(normals(6) + 20)
    assert InNumPy.calls == before


def iterate(function, count, x):
    return repeat(count, function, x)


def test_errors_end_the_loop_and_come_through():
    def checked(x):
        assert x[0] < 50, "too large"
        return x + 1

    def simulated(x):
        return x + 1 + 0 * in_numpy(x, 2.0, TABLE[0])[0]

    x, stream, forever = normals(6), Stream(0), torch.tensor(1e18)
    for function, error in (checked, AssertionError), (simulated, KeyError):
        for native in guarded(function, x)[0], WholeFunction(function, (x,), ""):
            with pytest.raises(error, match="too large"):
                run_compiled(iterate, native, forever, x, stream=stream, scope=native)
            found = run_compiled(iterate, native, torch.tensor(3.0), x, stream=stream, scope=native)
            assert_same(found, x + 3)


@pytest.mark.skipif(os.name == "nt", reason="it sends a signal")
def test_ctrl_c_comes_through_when_it_arrives_in_native_code():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Python raises KeyboardInterrupt only on the main thread")
    x, started = normals(6), threading.Event()
    slow = compile_function(lambda x: repeat(torch.tensor(10**6), torch.sin, x), (x,))
    callback = WholeFunction(lambda x: started.set() or x, (x,), "")
    loop = compile_function(lambda x: repeat(10**15, lambda y: slow(callback(y)), x), (x,))
    started.clear()
    threading.Thread(target=lambda: started.wait() and signal.raise_signal(signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        loop(x)


def test_a_call_back_may_run_native_code():
    x = normals(6)
    inner = compile_function(lambda x: x.cumsum(0).sin(), (x,))
    callback = WholeFunction(lambda x: inner(x), (x,), "")
    outer = compile_function(lambda x: x.exp() * callback(x.cos()) + x.exp().sum(), (x,))
    assert_same(outer(x), x.exp() * x.cos().cumsum(0).sin() + x.exp().sum())


def test_threads_get_the_same_bits_whichever_meets_a_path_first():
    def function(x):
        return max(x[0], x[1], x[2]).exp() * in_numpy(x, 2.0, TABLE[0])[0]

    rows = normals(200, 6).numpy()
    expected = guarded(function, normals(6))[0].each(rows)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(guarded(function, normals(6))[0].each, np.split(rows, 4))
    assert np.array_equal(np.concatenate(list(found)), expected)
