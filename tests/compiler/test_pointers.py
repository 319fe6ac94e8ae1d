"""A caller's code depends on its callees' signatures alone."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import NUTS, SIR, Langevin, MetropolisHastings
from pyro_samplers.compiler import Stream, compile_function, native, repeat, run_compiled
from tests.running import draws_of, run

from .agreement import assert_same, normals


@pytest.fixture
def compiled(monkeypatch):
    """The tapes that are turned into machine code."""
    tapes, code = [], native.Code
    monkeypatch.setattr(native, "Code", lambda tape: tapes.append(tape) or code(tape))
    return tapes


class Pair(NamedTuple):
    first: Any
    second: Any
    x: torch.Tensor


def alternate(pair):
    def step(x):
        return pair.first(x) - pair.second(pair.first(x / 2)) / 3

    return Pair(pair.second, pair.first, repeat(3, step, pair.x))


@pytest.fixture(params=["ours", "a user's"])
def call(request, monkeypatch):
    if request.param == "ours":
        monkeypatch.setattr(native, "_is_fixed", lambda static: True)
    caller = partial(alternate)  # which no other test has cached
    return lambda *fields: run_compiled(caller, Pair(*fields), stream=Stream(0))


def wave(seed):
    weights = normals(20, 20, seed=seed)
    return lambda x: (weights @ x.cos()).sin()


def test_other_callees_share_the_code_and_come_back_in_the_result(call, compiled):
    x, functions = normals(20), [wave(seed) for seed in range(3)]
    tall = normals(3000, 20) / 100
    functions.append(lambda x: (tall @ x).sin().flip(0) @ tall)  # with a far larger frame
    natives = [compile_function(function, (x,)) for function in functions]
    call(natives[0], natives[1], x)
    compiled.clear()
    for i, j in (1, 0), (2, 3), (3, 0):
        found = call(natives[i], natives[j], x)
        assert_same(found.x, alternate(Pair(functions[i], functions[j], x)).x)
        assert found[:2] == (natives[j], natives[i])
    assert not compiled


def test_one_callee_in_two_places_and_a_callee_of_another_type(call):
    x, functions = normals(20), [wave(0), wave(1), lambda x: (x > 0).float()]
    natives = [compile_function(function, (x,)) for function in functions]
    for i, j in (0, 0), (0, 1), (1, 1), (1, 2):
        expected = alternate(Pair(functions[i], functions[j], x)).x
        assert torch.allclose(call(natives[i], natives[j], x).x, expected, atol=1e-6)


def test_threads_run_one_code_with_nested_callees_of_their_own(call):
    def nested(inner, x):
        return inner(inner(x) + x.exp().sum()) * x

    x, waves = normals(20), [wave(seed) for seed in range(4)]
    inners = [compile_function(function, (x,)) for function in waves]
    outers = [compile_function(partial(nested, inner), (x,)) for inner in inners]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda i: call(outers[i % 4], inners[0], x).x, range(16)))
    for i, result in enumerate(found):
        assert_same(result, alternate(Pair(partial(nested, waves[i % 4]), waves[0], x)).x)


def test_a_caller_keeps_its_callee_and_its_code_does_not():
    x = normals(20)
    inner = compile_function(wave(11), (x,))
    outer, alive = compile_function(partial(lambda f, x: f(x) + 1, inner), (x,)), weakref.ref(inner)
    native._by_tape.clear()
    del inner
    gc.collect()
    assert alive()
    assert_same(outer(x), wave(11)(x) + 1)
    del outer
    gc.collect()
    assert not alive()


def test_all_calls_share_one_workspace():
    x = normals(5000)
    inner = compile_function(lambda a: ((x * a).sin().flip(0) * x).cumsum(0).flip(0)[7], (x[0],))
    outer = compile_function(lambda a: inner(inner(inner(a))), (x[0],))
    assert 5000 <= inner.frame_size < outer.frame_size < inner.frame_size + 100


def location(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 100.0))
    pyro.sample("y", dist.Normal(mean, 1.0).expand(y.shape).to_event(1), obs=y)


@pytest.mark.parametrize("kernel", [Langevin, MetropolisHastings, NUTS, SIR])
def test_a_refit_on_new_data_compiles_only_its_density(kernel, compiled):
    run(kernel(location, backend="native"), normals(30), draws=200, warmup=200)
    compiled.clear()
    y = normals(50) + 5 + len(kernel.__name__) / 7
    mcmc = run(kernel(location, backend="native"), y, draws=200, warmup=200)
    assert compiled and all(len(tape.inputs) == 1 for tape in compiled)  # of a position
    assert abs(draws_of(mcmc, "mean").mean() - y.mean()) < len(y) ** -0.5


def test_an_argument_is_handed_on_unless_it_is_written_to():
    def function(kept, changed):
        return kept, changed.mul_(2), kept[1:]

    kept, changed = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])
    found = run_compiled(function, kept, changed, stream=Stream(0))
    assert found[0] is kept
    assert [x.tolist() for x in found[1:]] == [[6.0, 8.0], [2.0]]
