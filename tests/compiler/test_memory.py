"""Native code keeps to its own stack, and what it points to outlives the call."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from pyro_samplers.compiler import Stream, compile_function, repeat, run_compiled
from pyro_samplers.compiler.runtime import stack

from .agreement import assert_same, normals, with_gradients
from .threads import on_small_stack


@with_gradients
def euler(rate):
    x = torch.ones(20)
    for _ in range(450):
        x = x + torch.exp(-rate * x) * torch.log1p(x) / 450
    return x


def stack_reached():
    pages = np.frombuffer(stack._local.idle[-1]._pages, np.uint8)
    return len(pages) - np.flatnonzero(pages)[0]


def test_a_long_program_needs_none_of_its_callers_stack():
    native, rate = compile_function(euler, (normals(20),)), normals(20, seed=1)
    found, reached = on_small_stack(128, lambda: (native(rate), stack_reached()))
    assert_same(found, euler(rate))
    assert 2**17 < reached < (native.stack_bytes - stack.LIBRARY_BYTES) / 4


def test_the_stack_has_room_for_nested_calls():
    def descend(step, rate):
        return repeat(2, lambda rate: rate - step(rate)[1], rate)

    inner, rate = compile_function(euler, (normals(20),)), normals(20, seed=1)
    outer = compile_function(lambda rate: descend(inner, rate), (rate,))
    assert outer.stack_bytes > inner.stack_bytes
    assert_same(on_small_stack(128, outer, rate), descend(euler, rate))


def test_lapack_needs_none_of_the_callers_stack():
    matrix = normals(300, 300) + 30 * torch.eye(300)
    native = compile_function(torch.linalg.inv, (matrix,))
    assert_same(on_small_stack(64, native, matrix), matrix.inverse())


def test_a_library_may_throw_and_catch_on_our_stack():
    """SciPy's ``erfinv`` does so outside its domain."""
    x = torch.tensor([2.0, -3.0, 0.5])
    assert_same(compile_function(torch.erfinv, (x,))(x), x.erfinv())


@pytest.mark.parametrize("shape", [(), (8,)])
def test_a_long_chain_compiles_on_a_small_stack(shape):
    @with_gradients
    def chain(x):
        y = x
        for _ in range(1200):  # deeper than Python recurses
            y = y * x + 0.1
        return y

    x = normals(*shape).tanh()
    # Python 3.13 itself recurses 10,000 deep to free a linked list.
    kilobytes = 2048 if sys.version_info[:2] == (3, 13) else 512
    assert_same(on_small_stack(kilobytes, lambda: compile_function(chain, (x,))(x)), chain(x))


def test_a_context_keeps_its_generator():
    stream, expected = Stream(3), run_compiled(torch.rand_like, normals(4), stream=Stream(3))
    stream.generator = None
    gc.collect()
    assert_same(run_compiled(torch.rand_like, normals(4), stream=stream), expected)


def test_draws_with_no_stream_read_no_freed_memory():
    """Python's debugging allocator overwrites what is freed."""
    program = (
        "import torch; from pyro_samplers.compiler import Stream, compile_function;"
        "x = torch.zeros(50); draw = compile_function(torch.randn_like, (x,));"
        "assert torch.equal(draw(x), draw(x, stream=Stream(0)))"
    )
    environment = os.environ | {"PYTHONMALLOC": "debug"}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0
