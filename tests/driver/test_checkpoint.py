"""Checkpoints continue bit for bit, survive kills, and refuse what is not theirs."""

import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import (
    SIR,
    CheckpointError,
    Langevin,
    MetropolisHastings,
    SamplingWarning,
)
from pyro_samplers.chains.compiled_model import CompiledModel
from pyro_samplers.compiler import NotCompilable
from pyro_samplers.driver import chunks
from pyro_samplers.driver.checkpoint import file
from pyro_samplers.proposals import RandomWalk
from tests.checks import assert_posterior
from tests.driver.splitting import assert_same_run, seeded
from tests.running import MEAN_AND_RATE, Y, each_kernel, mean_and_rate, normal_mean


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def assert_continues(path, kernel, *args, draws=200, **options):
    seeded(kernel(), *args, draws=draws // 2, **options).save(path)
    resumed = seeded(kernel(), *args, seed=2, draws=draws, checkpoint=path, **options)
    assert_same_run(resumed, seeded(kernel(), *args, draws=draws, **options))


@each_kernel
def test_save_and_continue(kernel_class, path):
    assert_continues(path, partial(kernel_class, mean_and_rate), Y)
    contents = torch.load(path, weights_only=True)
    assert contents["version"] == 2 and len(contents["run"]["chains"][1]["draws"]["mu"]) == 200
    assert list(path.parent.iterdir()) == [path]


def test_on_the_torch_back_end(path):
    kernel = partial(MetropolisHastings, mean_and_rate, backend="torch", thinning=1)
    assert_continues(path, kernel, Y, draws=20, warmup=5, save_params=["rate"])


def test_with_a_metric_that_warm_up_replaced(path):
    def walk():
        x = pyro.sample("x", dist.Normal(torch.zeros(300), 1.0).to_event(1))
        pyro.sample("total", dist.Normal(x.sum(), 0.1), obs=torch.tensor(0.0))

    assert_continues(path, partial(Langevin, walk), draws=20, num_chains=1)
    assert file.read(path)["chains"][0]["tuning"]["fields"]["metric"]["kind"] == "low-rank metric"


def test_after_native_code_was_given_up(path, monkeypatch):
    def verify(compiled, *draws):
        if compiled.native:
            raise NotCompilable("it disagrees")

    monkeypatch.setattr(CompiledModel, "verify", verify)
    assert_continues(path, partial(Langevin, mean_and_rate, thinning=1), Y, draws=10, warmup=0)


def test_a_finished_run_is_read_and_not_drawn_again(path, monkeypatch):
    first = seeded(Langevin(mean_and_rate), Y, draws=60, warmup=None, checkpoint=path)
    monkeypatch.delattr(chunks, "sample")
    before = path.stat()
    assert_same_run(seeded(Langevin(mean_and_rate), Y, draws=60, warmup=60, checkpoint=path), first)
    fewer = seeded(Langevin(mean_and_rate), Y, draws=10, warmup=None, checkpoint=path)
    assert fewer.num_samples == 10 and path.stat().st_ino == before.st_ino


def test_target_ess_ends_where_it_would_have(path):
    kernel = MetropolisHastings(mean_and_rate, proposal=RandomWalk(0.5), thinning=1)
    seeded(kernel, Y, draws=700).save(path)
    options = {"draws": 200, "target_ess": 300}
    assert_same_run(seeded(kernel, Y, checkpoint=path, **options), seeded(kernel, Y, **options))


KILLED = """
import os, signal, sys
from pyro_samplers import Langevin
from pyro_samplers.driver import chunks
from pyro_samplers.kernels import chain
from tests.running import Y, mean_and_rate
from tests.driver.splitting import seeded

def die_in(owner, name, call, before=lambda *args: None):
    original, calls = getattr(owner, name), []
    def dying(*args, **kwargs):
        calls.append(args)
        if len(calls) == call:
            before(*args)
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)
    setattr(owner, name, dying)

if sys.argv[2] == "warm-up":
    chunks.CHUNK_SECONDS = 0.0  # a write after each window
    die_in(chain, "finish", 1)
else:
    chunks.CHUNK_SECONDS, chunks.is_at = 100.0, lambda *args: False  # a write after each chain
    die_in(os, "fsync", 3, lambda descriptor: os.ftruncate(descriptor, 3000))
seeded(Langevin(mean_and_rate), Y, draws=200, checkpoint=sys.argv[1], checkpoint_every=1e-9)
"""


@pytest.mark.parametrize("moment", ["warm-up", "write"])
def test_a_new_process_continues_after_a_kill(moment, path):
    command = [sys.executable, "-c", KILLED, path, moment]
    killed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    stored = file.read(path)
    assert None in stored["chains"] and any(stored["warmup" if moment == "warm-up" else "chains"])
    resumed = seeded(Langevin(mean_and_rate), Y, seed=2, draws=200, checkpoint=path)
    assert_same_run(resumed, seeded(Langevin(mean_and_rate), Y, draws=200))
    assert list(path.parent.iterdir()) == [path]


def assert_refused(path, message, kernel, *args, **options):
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match=message):
        seeded(kernel, *args, draws=20, checkpoint=path, **options)
    assert path.read_bytes() == before


def test_damaged_files_are_refused(path):
    mcmc = seeded(Langevin(normal_mean), Y, draws=10)
    mcmc.save(path)
    whole, contents = path.read_bytes(), torch.load(path, weights_only=True)
    draw = mcmc.get_samples()["mu"][:10].numpy().tobytes()
    assert draw in whole
    for damaged in b"", b"mu,rate\n1,2", whole[: len(whole) // 2], whole.replace(draw, draw[::-1]):
        path.write_bytes(damaged)
        assert_refused(path, "damaged", Langevin(normal_mean), Y)
    for other, message in ({"weight": Y}, "not a checkpoint"), (contents | {"version": 3}, "newer"):
        torch.save(other, path)
        assert_refused(path, message, Langevin(normal_mean), Y)


def test_other_runs_are_refused(path):
    def shifted(y):
        normal_mean(y + 0.01)

    def walk(model=normal_mean, scale=1.0, **options):
        return MetropolisHastings(model, proposal=RandomWalk(scale), **options)

    seeded(walk(), Y, draws=10).save(path)
    assert_refused(path, "another model.*'rate'", walk(mean_and_rate), Y)
    assert_refused(path, "model or its data have changed", walk(shifted), Y)
    assert_refused(path, "other data", walk(), Y.flip(0))
    assert_refused(path, "kernel='MetropolisHastings', not 'SIR'", SIR(normal_mean), Y)
    assert_refused(path, "proposal.scale=1.0, not 2.0", walk(scale=2.0), Y)
    assert_refused(path, "thinning=None, not 3", walk(thinning=3), Y)
    assert_refused(path, "num_chains=2, not 3", walk(), Y, num_chains=3)
    assert_refused(path, "warmup_steps=100, not 50", walk(), Y, warmup=50)


def test_digest_sees_every_kind_of_data():
    def data(x):
        frame = pd.DataFrame({"name": ["a", "b"], "x": [1.0, x]})
        tensor = torch.tensor([0.0, x])
        return [
            frame,
            frame["x"],
            {"x": [x]},
            tensor.to_sparse(),
            tensor.bfloat16(),
            tensor.numpy(),
        ]

    ones, again, twos = ([file.digest(item) for item in data(x)] for x in (1.0, 1.0, 2.0))
    assert ones == again and not set(ones) & set(twos)


def test_tuning_of_another_release_is_made_again(path):
    first = seeded(Langevin(mean_and_rate), Y, draws=50, checkpoint=path)
    stored = file.read(path)
    for chain in stored["chains"]:
        chain["tuning"]["kind"] = "SinceRemoved"
    file.write(path, stored)
    with pytest.warns(SamplingWarning, match="warmed up again"):
        mcmc = seeded(Langevin(mean_and_rate), Y, draws=2000, checkpoint=path)
    assert torch.equal(mcmc.get_samples()["mu"][:50], first.get_samples()["mu"][:50])
    assert_posterior(mcmc, MEAN_AND_RATE)
