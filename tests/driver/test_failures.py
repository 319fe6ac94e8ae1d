"""After any error the draws so far are there, and the run goes on as if it had not stopped."""

import errno
import os
import pickle
import threading
import warnings
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from enum import Enum
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import MCMC, Langevin, MetropolisHastings, SamplingWarning, to_arviz
from pyro_samplers.chains.runner import Runner
from pyro_samplers.driver import chunks
from pyro_samplers.driver.checkpoint import file
from pyro_samplers.driver.globals import Globals
from pyro_samplers.kernels import chain as chain_module
from pyro_samplers.proposals import RandomWalk
from tests.driver.splitting import assert_same_run, seeded
from tests.running import Y, draws_of, each_backend, mean_and_rate, normal_mean

pytestmark = pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")


class Fault(Exception):
    pass


def walk(model=normal_mean, **options):
    return MetropolisHastings(model, proposal=RandomWalk(1.0), thinning=1, **options)


def failed(kernel, draws, error=Fault, warmup=0, match=None, **options):
    pyro.set_rng_seed(1)
    mcmc = MCMC(kernel, draws, warmup, disable_progbar=True, **{"num_chains": 2} | options)
    with pytest.raises(error, match=match):
        mcmc.run(Y)
    return mcmc


def assert_goes_on(mcmc, kernel, draws, warmup=0, **options):
    mcmc.extend(draws - mcmc.num_samples)
    assert_same_run(mcmc, seeded(kernel, Y, draws=draws, warmup=warmup, **options))


def fail_in(monkeypatch, owner, name, calls, error=Fault):
    """Those of its calls raise, after they have had their effect."""
    original, count = getattr(owner, name), iter(range(1, 10**9))

    def failing(*args, **kwargs):
        result = original(*args, **kwargs)
        if next(count) in calls:
            raise error
        return result

    monkeypatch.setattr(owner, name, failing)


class Fragile:
    """A model that raises while ``is_broken``, and breaks at the given call."""

    def __init__(self, call=None):
        self.calls, self.call, self.is_broken = 0, call, False

    def __call__(self, y):
        self.calls += 1
        self.is_broken |= self.calls == self.call
        if self.is_broken:
            raise Fault
        normal_mean(y)


@pytest.mark.parametrize("where", ["native", "torch", "batch", "executor"])
def test_a_hook_that_raises_leaves_every_chain_as_long(where):
    last = 990 if where in ("native", "executor") else 18

    def hook(kernel, params, stage, step):
        if (stage, step) == ("Sample [0]", last):
            raise Fault

    kernel = walk(backend="torch" if where == "torch" else "auto")
    options = {"num_chains": 3, "vectorize": where == "batch"}
    with ThreadPoolExecutor(1) as pool:
        executor = pool if where == "executor" else None
        mcmc = failed(kernel, last + 10, hook_fn=hook, executor=executor, **options)
        chains, count = draws_of(mcmc, "mu").shape
        assert chains == 3 and count == mcmc.num_samples > last
        assert len(mcmc.diagnostics()["divergences"]) == 3
        assert to_arviz(mcmc)["log_likelihood"]["y"].shape == (3, count, 3)
        assert_goes_on(mcmc, kernel, last + 20, **options)


@pytest.mark.parametrize("on_executor", [False, True])
def test_a_model_that_raises_late_keeps_its_draws_and_its_checkpoint(on_executor, tmp_path):
    model, path = Fragile(), tmp_path / "run.pt"
    kernel, options = walk(model, backend="torch"), {"num_chains": 1, "checkpoint": path}
    original = chunks.sample

    def sample(sampler, chain, *args):
        model.is_broken |= chain.history.length > 40
        return original(sampler, chain, *args)

    with ThreadPoolExecutor(1) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(chunks, "sample", sample)
            mcmc = failed(kernel, 60, executor=pool if on_executor else None, **options)
        assert 40 < mcmc.num_samples == len(file.read(path)["chains"][0]["draws"]["mu"])
        with pytest.raises(Fault):
            mcmc.extend(5)
        assert len(mcmc.get_samples()["mu"]) > 40
        model.is_broken = False
        assert_goes_on(mcmc, kernel, 70, num_chains=1)


def test_a_batch_goes_on_as_a_batch_after_the_model_is_mended():
    model = Fragile()
    options = {"num_chains": 4, "vectorize": True}
    mcmc = seeded(walk(model), Y, draws=5, warmup=0, **options)
    model.is_broken = True
    with pytest.raises(Fault):
        mcmc.extend(5)
    model.is_broken = False
    assert_goes_on(mcmc, walk(model), 10, **options)


@pytest.mark.parametrize("chain", [0, 1, 2])
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_chain_that_fails_in_warm_up_goes_on(chain, error, monkeypatch, tmp_path):
    kernel, options = Langevin(mean_and_rate), {"warmup": 50, "num_chains": 3}
    for name in "CHUNK_SECONDS", "_BRIEF_SECONDS":  # so that chains warm up in turn
        monkeypatch.setattr(chunks, name, 100.0)
    fail_in(monkeypatch, chain_module, "finish", {chain + 1}, error)
    mcmc = failed(kernel, 20, error, num_threads=1, **options)
    whole = seeded(kernel, Y, draws=30, **options)
    assert mcmc.num_chains == (chain or 3) and (mcmc.num_samples > 0) == (chain > 0)
    assert torch.equal(
        draws_of(mcmc, "mu"), draws_of(whole, "mu")[: mcmc.num_chains, : mcmc.num_samples]
    )
    mcmc.extend(25 - mcmc.num_samples)
    mcmc.save(tmp_path / "run.pt")
    assert_same_run(seeded(kernel, Y, draws=30, checkpoint=tmp_path / "run.pt", **options), whole)


@each_backend
@pytest.mark.parametrize("owner, name", [(MetropolisHastings, "check"), (Runner, "run")])
def test_a_chunk_that_fails_is_made_again(owner, name, backend, monkeypatch):
    kernel = walk(backend=backend)
    fail_in(monkeypatch, owner, name, {4})
    assert_goes_on(failed(kernel, 20, num_threads=1), kernel, 25)


def test_too_many_draws_to_hold():
    mcmc = seeded(walk(), Y, draws=10, warmup=0)
    with pytest.raises(MemoryError):
        mcmc.extend(2**56)
    assert mcmc.num_samples == 10
    assert_goes_on(mcmc, walk(), 20)


def test_a_warning_that_is_an_error():
    kernel = MetropolisHastings(normal_mean, proposal=RandomWalk(1e9), thinning=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mcmc = failed(kernel, 200, SamplingWarning)
    assert mcmc.num_samples == 200
    assert_goes_on(mcmc, kernel, 210)


def test_a_second_run_that_fails_is_not_mixed_with_the_first(monkeypatch):
    mcmc = seeded(walk(), Y, draws=10, warmup=0)
    with pytest.raises(TypeError):
        mcmc.run()
    assert mcmc.num_samples == 10 and to_arviz(mcmc)["observed_data"]["y"].shape == (3,)
    fail_in(monkeypatch, chunks, "warmup", {1})
    pyro.set_rng_seed(1)
    with pytest.raises(Fault):
        mcmc.run(Y[:2])
    with pytest.raises(RuntimeError, match="no draws yet"):
        mcmc.diagnostics()
    mcmc.extend(10 - mcmc.num_samples)
    assert_same_run(mcmc, seeded(walk(), Y[:2], draws=10, warmup=0))


class Pickling(Executor):
    """Runs tasks at once on copies, in a process with other settings, and loses one if asked."""

    def __init__(self, lost=None):
        self.count, self.lost, self.left = 0, lost, []

    def submit(self, task):
        future, sent, dtype = Future(), pickle.dumps(task), torch.get_default_dtype()
        self.count += 1
        if self.count == self.lost:
            future.set_exception(Fault())
            return future
        with pyro.get_param_store().scope():
            torch.set_default_dtype(torch.float16)
            future.set_result(pickle.loads(pickle.dumps(pickle.loads(sent)())))
            self.left.append((torch.get_default_dtype(), list(pyro.get_param_store())))
            torch.set_default_dtype(dtype)
        return future


def test_chains_of_an_executor_are_kept_when_one_is_lost():
    mcmc = failed(walk(), 50, num_chains=3, executor=Pickling(lost=2))
    assert draws_of(mcmc, "mu").shape == to_arviz(mcmc)["sample_stats"]["lp"].shape == (2, 50)
    assert_goes_on(mcmc, walk(), 60, num_chains=3)


def with_a_param(y):
    normal_mean(y + pyro.param("shift", torch.tensor(1.0)))


def test_a_task_leaves_the_worker_as_it_was():
    executor = Pickling()
    seeded(walk(with_a_param), Y, draws=5, warmup=0, executor=executor)
    assert executor.left == [(torch.float16, [])] * 2


def test_tasks_with_other_settings_take_turns():
    def settings(dtype, value):
        torch.set_default_dtype(dtype)
        pyro.get_param_store()["a"] = torch.tensor(value)
        return Globals()

    def task(given, barrier=None):
        with given.applied():
            if barrier:
                barrier.wait(10)
            return torch.get_default_dtype(), pyro.param("a").item()

    first, second = settings(torch.float64, 1.0), settings(torch.float16, 2.0)
    settings(torch.float32, 3.0)
    with ThreadPoolExecutor(3) as pool:
        barrier = threading.Barrier(2)
        tasks = [
            pool.submit(task, *args) for args in [(first, barrier), (second,), (first, barrier)]
        ]
    assert [t.result() for t in tasks] == [
        (torch.float64, 1),
        (torch.float16, 2),
        (torch.float64, 1),
    ]
    assert (torch.get_default_dtype(), pyro.param("a").item()) == (torch.float32, 3)


@pytest.fixture
def disk(monkeypatch):
    """A list of the writes that run out of room part-way, by number."""
    full, count, original = [], iter(range(1, 10**9)), Path.open

    class Cramped:
        def __init__(self, opened):
            self.opened, self.flush = opened, opened.flush

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.opened.close()

        def write(self, data):
            if self.opened.tell() > 500:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return self.opened.write(data)

    def opening(path, mode="r", *args, **kwargs):
        opened = original(path, mode, *args, **kwargs)
        return Cramped(opened) if mode == "wb" and next(count) in full else opened

    monkeypatch.setattr(Path, "open", opening)
    return full


@pytest.mark.parametrize("write", [1, 2])
def test_sampling_goes_on_past_a_failed_write(write, disk, tmp_path):
    disk.append(write)
    stored = {"draws": 20, "warmup": 0, "checkpoint": tmp_path / "run.pt"}
    with pytest.warns(SamplingWarning, match="Cannot write the checkpoint .*run.pt.*No space"):
        mcmc = seeded(walk(), Y, checkpoint_every=1e-9, **stored)
    assert [len(c["draws"]["mu"]) for c in file.read(tmp_path / "run.pt")["chains"]] == [20, 20]
    assert_goes_on(mcmc, walk(), 30)


def test_a_disk_that_stays_full(disk, tmp_path):
    path, message = tmp_path / "run.pt", "Cannot write the checkpoint .*run.pt.*No space"
    seeded(walk(), Y, draws=10, warmup=0).save(path)
    before = path.read_bytes()
    disk.extend(range(100))
    mcmc = failed(walk(), 20, OSError, match=message, checkpoint=path, checkpoint_every=1e-9)
    with pytest.raises(OSError, match=message):
        mcmc.save(path)
    assert mcmc.num_samples == 20
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    disk.clear()
    assert_goes_on(mcmc, walk(), 30)


class Name(str, Enum):
    SLOPE = "slope"


def test_names_and_options_of_other_types_can_be_read_back(tmp_path):
    names = [*np.array(["a", "b"]), Name.SLOPE]

    def model():
        for name in names:
            pyro.sample(name, dist.Normal(0.0, 1.0))

    kernel = Langevin(model, adapt_mass_matrix=np.True_, num_steps=np.int64(2))
    options = {"save_params": names[1:], "num_chains": np.int64(2)}
    seeded(kernel, draws=10, **options).save(tmp_path / "run.pt")
    assert torch.load(tmp_path / "run.pt", weights_only=True)["version"] == file.VERSION
    resumed = seeded(kernel, draws=20, checkpoint=tmp_path / "run.pt", **options)
    assert_same_run(resumed, seeded(kernel, draws=20, **options))


def test_numpy_strings_in_an_old_file_can_be_read(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file, "plain", lambda nest: nest)
        file.write(tmp_path / "run.pt", {np.str_("a"): [np.str_("b")]})
    assert repr(file.read(tmp_path / "run.pt")) == "{'a': ['b']}"
