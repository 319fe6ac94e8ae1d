"""Loops, calls of compiled functions, and stopping."""

import threading

import pytest
import torch

from pyro_samplers.compiler import (
    Stopped,
    Stream,
    compile_function,
    repeat,
    run_compiled,
    scan,
    when,
)

from .agreement import assert_same, normals, with_gradients


def swap_and_mix(carry):
    x, y, fixed = carry
    return y, (x + y.flip(0) * fixed).tanh(), fixed


def nested(count, x):
    def outer(carry):
        x, passes = carry
        return repeat(passes, lambda y: y * 0.9 + x.exp().sum() * 1e-3, x), passes + 1

    return repeat(count, outer, (x, count * 0))


def shared_with_the_outside(count, x):
    return repeat(count, lambda y: y + x.exp(), x) * x.exp()


def update_in_place(count, x):
    def body(y):
        y = y.clone()
        y[1:] += y[0] * 0.1
        return y

    return repeat(count, body, x), x


LOOPS = {
    "swap": lambda n, x: repeat(n, swap_and_mix, (x, x.cos(), x * 2)),
    "until": lambda n, x: repeat(n, lambda y: y * 2, x, until=lambda y: y.abs().max() > 9),
    "when": lambda n, x: when(n > 1, lambda y: y.exp(), x),
    "data as carry": lambda n, x: repeat(n, lambda y: y + x, torch.ones(x.shape)),
    "constant body": lambda n, x: repeat(n, lambda y: torch.ones(y.shape), x),
    "transposed": lambda n, x: repeat(n, lambda y: y.transpose(0, -1) * 0.5 + x, x),
    "nested": nested,
    "shared": shared_with_the_outside,
    "in place": update_in_place,
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("shape", [(3,), (19,), (9, 9)])
def test_loops_agree_with_python(name, shape):
    native = compile_function(LOOPS[name], (torch.tensor(2), normals(*shape)))
    for count in (0, 1, 5):
        args = torch.tensor(count), normals(*shape, seed=1)
        assert_same(native(*args), LOOPS[name](*args))


@pytest.mark.parametrize("shape", [(), (3,), (19,), (5, 9)])
@pytest.mark.parametrize("capacity", [1, 3, 11])
def test_scan(shape, capacity):
    def function(count, x):
        return scan(count, capacity, lambda y: (y.sin() + x, (y, y.sum() > 0)), x)

    x = normals(*shape)
    native = compile_function(function, (torch.tensor(1), -x))
    for count in (1, capacity):
        (carry, rows), expected = native(torch.tensor(count), x), function(torch.tensor(count), x)
        assert_same((carry, tuple(row[:count] for row in rows)), expected)
    assert_same(native(torch.tensor(10**6), x), expected)  # never past its capacity


def test_a_compiled_function_is_called_from_another():
    gradient = with_gradients(lambda x: x.logsumexp(0))

    def descend(step, x):
        return repeat(4, lambda x: x - step(x)[1] * step(-x)[0], x)

    x = normals(19)
    native = compile_function(gradient, (-x,))
    assert_same(run_compiled(descend, native, x, stream=Stream(0)), descend(gradient, x))


def test_an_index_is_not_checked_in_a_branch_that_is_not_taken():
    def function(index, x):
        return when((index < 3).all(), lambda y: y + x[index], x[:1])

    native = compile_function(function, (torch.tensor([0]), normals(3)))
    assert_same(native(torch.tensor([10**9]), normals(3)), normals(3)[:1])


def test_a_stream_is_stopped_from_another_thread():
    native = compile_function(lambda n, x: repeat(n, torch.cos, x), (torch.tensor(1), normals()))
    stream = Stream(0)
    threading.Timer(0.05, stream.stop).start()
    with pytest.raises(Stopped):
        native(torch.tensor(10**9), normals(), stream=stream)


def test_a_body_must_keep_its_shapes():
    with pytest.raises(ValueError, match="shapes"):
        compile_function(lambda x: repeat(2, lambda y: y[1:], x), (normals(3),))
