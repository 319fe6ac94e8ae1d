"""A checkpoint keeps the progress of warm-up, and a run goes on from it bit for bit."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import pytest
import torch
import zuko

from pyro_samplers import (
    MCMC,
    NUTS,
    SGLD,
    SIR,
    CheckpointError,
    Gibbs,
    Langevin,
    MetropolisHastings,
    PlainLangevin,
    Rejection,
    Tempered,
)
from pyro_samplers.driver import chunks
from pyro_samplers.driver.checkpoint import chains, file
from pyro_samplers.driver.vectorised import sampling
from pyro_samplers.driver.vectorised import warmup as vectorised_warmup
from pyro_samplers.proposals import Flow
from tests.driver.splitting import assert_same_run, seeded
from tests.driver.stored_runs import discrete, minibatched, model, wide
from tests.proof.samplers import Stretches
from tests.running import Y

pytestmark = pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")


class Fault(Exception):
    pass


class Windows:
    """Counts the windows of warm-up, each of which is a chunk, and fails after ``most``."""

    def __init__(self, monkeypatch):
        self.count, self.most, self.error, self._warmup = 0, None, Fault, chunks.warmup
        monkeypatch.setattr(chunks, "CHUNK_SECONDS", 0.0)
        monkeypatch.setattr(chunks, "warmup", self)

    def __call__(self, chain, runner):
        if self.count == self.most:
            raise self.error
        self.count += 1
        return self._warmup(chain, runner)

    def of(self, run, **options):
        """The run, and the number of its windows."""
        self.count, self.most = 0, None
        return run(**options), self.count

    def stop(self, run, most, error=Fault, **options):
        self.count, self.most, self.error = 0, most, error
        with pytest.raises(error):
            run(**options)


@pytest.fixture
def windows(monkeypatch):
    return Windows(monkeypatch)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def runs_of(kernel=lambda: Langevin(model), **settings):
    settings = {"draws": 5, "warmup": 40, "num_chains": 1} | settings
    return lambda **options: seeded(kernel(), Y, **settings | options)


def heavy_tailed(y):
    pyro.sample("x", dist.Cauchy(0.0, 1.0))


def labels(y):
    pyro.sample("label", dist.Categorical(y))


def small_flow(size):
    return zuko.flows.MAF(size, transforms=1, hidden_features=[4])


KERNELS = {
    "Langevin": partial(Langevin, model),
    "NUTS": partial(NUTS, model),
    "MetropolisHastings": partial(MetropolisHastings, model),
    "SIR": partial(SIR, model),
    "PlainLangevin": partial(PlainLangevin, model),
    "Gibbs": partial(Gibbs, discrete),
    "Tempered": lambda **options: Tempered(Langevin(model, **options), num_temperatures=3),
    "SGLD": partial(SGLD, minibatched),
    "Flow": partial(MetropolisHastings, model, proposal=Flow(small_flow)),
    "a user's": partial(Stretches, model),
}
OTHER_MODELS = {
    "low rank": partial(Langevin, wide),
    "heavy tails": partial(Langevin, heavy_tailed),
    "only discrete": partial(MetropolisHastings, labels),
}


@pytest.mark.parametrize("name", KERNELS | OTHER_MODELS)
def test_a_run_goes_on_from_every_window(name, windows, path):
    run = runs_of((KERNELS | OTHER_MODELS)[name])
    whole, total = windows.of(run)
    for done in range(total - 1):
        windows.stop(run, 1, checkpoint=path, seed=1 + done)
    resumed, left = windows.of(run, checkpoint=path, seed=0)
    assert total > 2 and left == 1
    assert_same_run(resumed, whole)
    assert file.read(path)["warmup"] == [None]


@pytest.mark.parametrize("name", KERNELS)
def test_on_the_torch_back_end(name, windows, path):
    run = runs_of(partial(KERNELS[name], backend="torch", thinning=1), warmup=2)
    whole, total = windows.of(run)
    windows.stop(run, total // 2, checkpoint=path)
    resumed, left = windows.of(run, checkpoint=path, seed=2)
    assert left == total - total // 2
    assert_same_run(resumed, whole)


def test_a_kernel_with_no_stages_of_its_own(windows, path):
    run = runs_of(partial(Rejection, model))
    windows.stop(run, 0, checkpoint=path)
    assert_same_run(windows.of(run, checkpoint=path, seed=2)[0], run())


@pytest.mark.parametrize("first", ["here", "executor"])
@pytest.mark.parametrize("second", ["here", "executor"])
def test_with_an_executor(first, second, windows, path):
    run = runs_of()
    whole, total = windows.of(run)
    with ThreadPoolExecutor(1) as executor:
        on = {"here": None, "executor": executor}
        windows.stop(run, 4, checkpoint=path, executor=on[first])
        resumed, left = windows.of(run, checkpoint=path, seed=2, executor=on[second])
    assert left == total - 4
    assert_same_run(resumed, whole)


def test_a_batch_keeps_its_finished_warm_up(path, monkeypatch):
    def fail(*args):
        raise Fault

    kernel = partial(Langevin, model, backend="torch", thinning=1)
    run = runs_of(kernel, warmup=2, num_chains=3, vectorize=True)
    whole = run()
    with monkeypatch.context() as patch, pytest.raises(Fault):
        patch.setattr(sampling, "recorded", fail)
        run(checkpoint=path)
    monkeypatch.setattr(vectorised_warmup, "warmup", fail)
    assert_same_run(run(checkpoint=path, seed=2), whole)


def test_ctrl_c_keeps_each_chain_and_the_hook_goes_on(windows, path):
    run, seen = runs_of(partial(Langevin, model, backend="torch", thinning=1), warmup=2), []
    options = {"num_chains": 2, "hook_fn": lambda *args: seen.append(args[2:])}
    whole, total = windows.of(run, **options)
    expected, seen[:] = sorted(seen), []
    windows.stop(run, 6, KeyboardInterrupt, checkpoint=path, **options)
    with pytest.raises(CheckpointError, match="no draws yet"):
        MCMC.load(path)
    resumed, left = windows.of(run, checkpoint=path, **options)
    assert left == total - 6 and sorted(seen) == expected
    assert_same_run(resumed, whole)


def test_the_interval_applies_in_warm_up(windows, path, monkeypatch):
    written = []
    monkeypatch.setattr(file, "write", lambda path, run: written.append(run["warmup"][0]))
    _, total = windows.of(runs_of(), checkpoint=path, checkpoint_every=1e-9)
    assert len(list(filter(None, written))) == total - 1
    written.clear()
    runs_of()(checkpoint=path)
    assert written == [None, None]


def test_the_file_does_not_grow_with_warm_up(windows, tmp_path):
    def size(steps):
        run, path = runs_of(warmup=steps), tmp_path / f"{steps}.pt"
        windows.stop(run, windows.of(run)[1] - 1, checkpoint=path)
        return path.stat().st_size

    assert size(200_000) < 1.1 * size(50_000)


def assert_begins_again(windows, path, run):
    whole, total = windows.of(run)
    resumed, left = windows.of(run, checkpoint=path, seed=2)
    assert left == total
    assert_same_run(resumed, whole)


def test_another_release_begins_again(windows, path, monkeypatch):
    windows.stop(runs_of(), 4, checkpoint=path)
    monkeypatch.setattr(chains, "release_digest", lambda: b"another")
    assert_begins_again(windows, path, runs_of())


def test_another_back_end_begins_again(windows, path):
    def run(backend):
        return runs_of(partial(Langevin, model, thinning=1, backend=backend), warmup=2)

    windows.stop(run("torch"), 3, checkpoint=path)
    assert_begins_again(windows, path, run("native"))


def with_first(stage, monkeypatch):
    schedule = Langevin.warmup_schedule
    monkeypatch.setattr(Langevin, "warmup_schedule", lambda *args: (stage, *schedule(*args)))


def test_another_schedule_begins_again(windows, path, monkeypatch):
    windows.stop(runs_of(), 4, checkpoint=path)
    with_first(lambda runner, chain: chain, monkeypatch)
    assert_begins_again(windows, path, runs_of())


class Noted(NamedTuple):
    note: object

    def __call__(self, runner, chain):
        return chain


@pytest.mark.parametrize("note", [lambda: 0, torch.ones(2).numpy().astype(object)])
def test_a_part_that_cannot_be_stored_begins_again(note, windows, path, monkeypatch):
    def add_a_stage(runner, chain):
        return chain.noting(schedule=(Noted(note), *chain.warmup.schedule))

    with_first(add_a_stage, monkeypatch)
    windows.stop(runs_of(), 1, checkpoint=path)
    assert_begins_again(windows, path, runs_of())
