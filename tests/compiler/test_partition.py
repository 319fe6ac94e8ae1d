"""A long function is compiled in short parts, between which its caller can stop it."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import MCMC, Langevin
from pyro_samplers.compiler import Stream, compile_function, repeat, reporting_to
from pyro_samplers.compiler.codegen import partition
from pyro_samplers.compiler.runtime import cache, machine

from .agreement import assert_same, normals, with_gradients


def steps(count):
    @with_gradients
    def function(x):
        y, is_positive = x, x[0] > 0
        for _ in range(count):
            y = torch.where(is_positive, y.sin(), y * x[1]) / (1 + y.square().sum())
        return y

    return lambda x: (function(x), repeat(3, lambda y: y * x[1].exp(), x))


def test_parts_stay_short_and_pass_on_numbers_and_truths(monkeypatch, tmp_path):
    compile_function(torch.sin, (normals(3),))
    lengths, compile_ = [], machine._object_file
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(partition, "_MAX_PART_LINES", 300)
    monkeypatch.setattr(
        machine, "_object_file", lambda *a: lengths.append(a[0].count("\n")) or compile_(*a)
    )
    native = compile_function(steps(20), (normals(20),))
    for x in normals(20), -normals(20):
        assert_same(native(x), steps(20)(x))
    assert max(lengths) < sum(lengths) / 5


@pytest.mark.parametrize("stage", ["recording", "translating", "generating code"])
def test_a_stopped_stream_ends_each_stage(stage, monkeypatch, tmp_path):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    stream, function, x = Stream(0), steps(len(stage) // 2), normals(20)
    stream.stop()
    with reporting_to(lambda now: now == stage and stream.interrupt_if_stopped()):
        with pytest.raises(KeyboardInterrupt):
            compile_function(function, (x,))
    assert_same(compile_function(function, (x,))(x), function(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_quiet", [False, True])
def test_the_bar_says_that_it_compiles(capsys, is_quiet):
    kernel = Langevin(lambda: pyro.sample("x", dist.Normal(0.0, 1.0)))
    MCMC(kernel, 5, 5, disable_progbar=is_quiet).run()
    assert ("Compiling" in capsys.readouterr().err) != is_quiet
