"""Long runs, many models, several threads, and a fork."""

import gc
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.poutine.runtime import _PYRO_STACK

from pyro_samplers import SIR, Langevin, MetropolisHastings
from pyro_samplers.compiler import compile_function
from pyro_samplers.kernels.sampler import build_sampler
from pyro_samplers.target import PYRO_LOCK
from tests.checks import assert_moments, assert_posterior
from tests.proof.effort import LONG, sized
from tests.running import NORMAL_MEAN, Y, draws_of, normal_mean, run

needs_proc = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads /proc")


def resident_bytes():
    gc.collect()
    return 4096 * int(Path("/proc/self/statm").read_text().split()[1])


def shifted(centre):
    pyro.sample("x", dist.Normal(centre, 1.0))


@needs_proc
def test_a_million_draws_cost_only_what_is_kept():
    run(Langevin(normal_mean), Y)
    before, count = resident_bytes(), sized(1_000_000, 10_000_000)
    mcmc = run(Langevin(normal_mean), Y, draws=count)
    # A draw's statistics are kept with it, in about a dozen numbers.
    assert resident_bytes() - before < 200 * count
    assert_posterior(mcmc, NORMAL_MEAN)


@needs_proc
def test_memory_is_flat_over_many_models():
    """Once the caches are full. The short version compiles each model and does not run it."""

    def use(models):
        for centre in models:
            if LONG:
                x = draws_of(run(Langevin(shifted), centre, draws=100), "x")
                assert abs(x.mean() - centre) < 1
            else:
                build_sampler(Langevin(shifted, backend="native"), (centre,), {})
        return resident_bytes()

    first, more = sized((30, 50), (200, 800))
    full = use(map(float, range(first)))
    assert use(map(float, range(first, first + more))) - full < 2**21 + 2**14 * more


@pytest.mark.parametrize("backends", [["native"], ["torch"], ["native", "torch"]], ids="-".join)
def test_runs_on_several_threads_do_not_mix(backends):
    def job(index):
        backend = backends[index % len(backends)]
        kernel = (Langevin, MetropolisHastings, SIR)[index % 3 if backend == "native" else 0]
        draws, warmup = (1000, 100) if backend == "native" else (100, 10)
        centre = 10.0 * (index % sized(2, 40))
        mcmc = run(kernel(shifted, backend=backend), centre, draws=draws, warmup=warmup)
        return draws_of(mcmc, "x") - centre

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(job, range(sized(4, 60))))
    finally:
        sys.setswitchinterval(interval)
    assert not _PYRO_STACK
    assert len({draws[0, -1].item() for draws in results}) == len(results)
    # A run through torch is too short to judge alone, but one draw of another's is 10 away.
    pooled = torch.cat(results, 1)
    assert pooled.abs().max() < 6
    assert_moments(pooled, 0.0, 1.0)


def test_a_thread_that_holds_pyros_lock_can_compile():
    """As one that rebuilds a run does, while another is recording a model."""
    recording = threading.Event()

    def model_like(x):
        recording.set()
        assert PYRO_LOCK.acquire(timeout=20), "deadlock"
        PYRO_LOCK.release()
        return x + 1

    with ThreadPoolExecutor(1) as pool:
        with PYRO_LOCK:
            other = pool.submit(compile_function, model_like, (torch.zeros(2),))
            recording.wait()
            assert compile_function(torch.exp, (torch.zeros(()),))(torch.zeros(())) == 1
        assert other.result()(torch.ones(2)).tolist() == [2, 2]


def test_recording_does_not_rewind_another_thread():
    drawn = []

    def noisy(x):
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(torch.rand, 1).result().item())
        return x + torch.randn_like(x) + torch.rand(2) + torch._standard_gamma(x.exp())

    compile_function(noisy, (torch.zeros(2),), (torch.ones(2),))
    drawn.append(torch.rand(1).item())
    pyro.set_rng_seed(0)
    assert drawn == [torch.rand(1).item() for _ in drawn]


def _run_in_child(connection):
    """One model that the parent compiled, and one that it did not."""
    old, new = run(Langevin(normal_mean), Y, num_chains=2), run(SIR(shifted), -7.5, num_chains=2)
    connection.send([draws_of(old, "mu").numpy(), draws_of(new, "x").numpy()])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("repeat", range(sized(1, 20)))
def test_fork_after_a_native_run(repeat):
    pyro.set_rng_seed(repeat)
    run(Langevin(normal_mean, backend="native"), Y, num_chains=2)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_run_in_child, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    try:
        assert ours.poll(120), "the child hangs"
        old, new = ours.recv()
    finally:
        child.kill()
        child.join()
    assert_moments(old, *NORMAL_MEAN["mu"])
    assert_moments(new, -7.5, 1.0)
