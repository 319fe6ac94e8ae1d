"""``pyro_samplers.MCMC`` behaves as Pyro's does, and adds threads and Ctrl-C."""

import inspect
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pyro
import pytest
import torch
from pyro.infer import NUTS, Predictive
from pyro.infer.mcmc.util import initialize_model

from pyro_samplers import (
    MCMC,
    Langevin,
    MetropolisHastings,
    PlainLangevin,
    SamplingWarning,
    to_arviz,
)
from pyro_samplers.chains.runner import Runner
from pyro_samplers.driver import chunks
from pyro_samplers.kernels import chain as chain_module
from tests.checks import assert_posterior
from tests.running import (
    MEAN_AND_RATE,
    Y,
    draws_of,
    each_backend,
    each_driver,
    each_kernel,
    mean_and_rate,
    normal_mean,
    run,
    standard_normal,
)


def seeded(kernel, *args, seed=1, **options):
    pyro.set_rng_seed(seed)
    return run(kernel, *args, **options).get_samples(group_by_chain=True)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_workers_end():
    assert not [t for t in threading.enumerate() if t.name.startswith("ThreadPoolExecutor")]


def test_arguments_are_pyros():
    def described(driver):
        return [(p.name, p.default) for p in inspect.signature(driver).parameters.values()]

    theirs = described(pyro.infer.MCMC)
    assert described(MCMC)[: len(theirs)] == theirs


def test_inherited_methods(capsys):
    mcmc = run(Langevin(mean_and_rate), Y, draws=50, num_chains=11)
    assert isinstance(mcmc, pyro.infer.MCMC)
    assert mcmc.get_samples()["mu"].shape == (550,)
    assert mcmc.get_samples(7)["mu"].shape == (7,)
    assert len(mcmc.diagnostics()["divergences"]) == 11
    mcmc.summary()
    assert "r_hat" in capsys.readouterr().out
    assert Predictive(mean_and_rate, mcmc.get_samples(7))(Y)["y"].shape == (7, 3)
    assert to_arviz(mcmc)["sample_stats"]["step_size"].shape == (11, 50)


def test_lambda_with_more_chains_than_threads():
    mcmc = run(Langevin(lambda: mean_and_rate(Y)), draws=500, num_chains=5, num_threads=2)
    assert_posterior(mcmc, MEAN_AND_RATE)
    assert len(draws_of(mcmc, "mu")[:, -1].unique()) == 5


@each_kernel
@each_backend
def test_draws_depend_on_the_seed_and_not_on_the_threads(kernel_class, backend, monkeypatch):
    monkeypatch.setattr("pyro_samplers.driver.chunks._BRIEF_SECONDS", 0.0)
    draws, warmup, thinning = (700, 100, "auto") if backend == "native" else (10, 0, 1)
    kernel = kernel_class(mean_and_rate, backend=backend, thinning=thinning)
    options = {"draws": draws, "warmup": warmup, "num_chains": 3}
    alone = seeded(kernel, Y, num_threads=1, **options)
    assert_same(seeded(kernel, Y, num_threads=3, **options), alone)
    assert not torch.equal(seeded(kernel, Y, seed=2, **options)["mu"], alone["mu"])


@each_kernel
def test_both_drivers_give_the_same_chain(kernel_class):
    ours = seeded(kernel_class(mean_and_rate), Y, draws=300)
    assert_same(seeded(kernel_class(mean_and_rate), Y, draws=300, driver=pyro.infer.MCMC), ours)


COLD_THEN_CACHED = """
import torch
from pyro_samplers import MetropolisHastings
from pyro_samplers.proposals import Blocks, Prior
from tests.running import Y, mean_and_rate, run

def draws():
    torch.manual_seed(1)
    kernel = MetropolisHastings(mean_and_rate, proposal=Blocks({"mu": Prior()}))
    return run(kernel, Y, draws=50, num_chains=2).get_samples(), torch.rand(())

torch.testing.assert_close(draws(), draws(), rtol=0, atol=0)
"""


def test_cold_and_cached_code_give_the_same_draws():
    command, root = [sys.executable, "-c", COLD_THEN_CACHED], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@each_driver
@pytest.mark.parametrize("size", [3, 5000])
def test_code_is_not_reused_once_data_change(driver, size):
    data, settings = torch.zeros(size, dtype=torch.float64), {"shift": 0.0}

    def model():
        normal_mean(data + settings["shift"])

    def check():
        mcmc.run()
        mean = (data + settings["shift"]).sum() / (size + 1)
        assert_posterior(mcmc, {"mu": (mean, (size + 1) ** -0.5)})

    mcmc = driver(Langevin(model, backend="native"), 300, disable_progbar=True)
    check()
    data[size // 2] = size
    check()
    data.numpy()[size // 2] = -size  # torch does not see this write
    check()
    settings["shift"] = 2.0
    check()


@each_backend
@pytest.mark.parametrize("chains", [1, 2])
def test_hook_sees_every_draw_on_the_callers_thread(backend, chains):
    calls, kernel = {}, Langevin(mean_and_rate, backend=backend, thinning=1)

    def hook(hooked, params, stage, step):
        assert hooked is kernel and threading.current_thread() is threading.main_thread()
        calls.setdefault(stage, []).append((step, params["rate"]))

    mcmc = run(kernel, Y, draws=20, warmup=4, num_chains=chains, hook_fn=hook)
    for chain in range(chains):
        suffix = f" [{chain}]" if chains > 1 else ""
        assert [step for step, _ in calls["Warmup" + suffix]] == list(range(4))
        steps, rates = zip(*calls["Sample" + suffix], strict=True)
        assert steps == tuple(range(20))
        assert_same(torch.stack(rates), draws_of(mcmc, "rate")[chain])


def test_chains_that_take_long_run_at_once(monkeypatch):
    finish, meeting = chain_module.finish, threading.Barrier(2, timeout=60)

    def waiting_for_the_other(*args, **kwargs):
        meeting.wait()
        return finish(*args, **kwargs)

    monkeypatch.setattr(chain_module, "finish", waiting_for_the_other)
    mcmc = run(Langevin(standard_normal), draws=500, num_chains=2, num_threads=2)
    assert draws_of(mcmc, "x").shape == (2, 500)


def test_error_in_a_hook_leaves_no_thread_running():
    def hook(*call):
        raise RuntimeError("from the hook")

    with pytest.raises(RuntimeError, match="from the hook"):
        run(Langevin(standard_normal), draws=10**6, num_chains=2, hook_fn=hook)
    assert_workers_end()


def test_save_params_keeps_the_same_draws_and_does_not_linger():
    kernel = Langevin(mean_and_rate)
    some = seeded(kernel, Y, draws=20, save_params=["rate"])
    everything = seeded(kernel, Y, draws=20)
    assert set(everything) == {"mu", "rate"}
    assert_same(some, {"rate": everything["rate"]})


def test_each_chain_starts_from_its_own_initial_params():
    kernel = PlainLangevin(mean_and_rate, step_size=1e-12)
    starts = {"mu": torch.tensor([5.0, -5.0]), "rate": torch.tensor([1.0, 0.0])}
    mcmc = run(kernel, Y, draws=1, warmup=0, num_chains=2, initial_params=starts)
    expected = {"mu": starts["mu"], "rate": starts["rate"].exp()}
    torch.testing.assert_close(mcmc.get_samples(), expected)


@each_driver
def test_transforms_given_to_the_kernel(driver):
    start, potential_fn, transforms, _ = initialize_model(mean_and_rate, (Y,))
    kernel = Langevin(potential_fn=potential_fn, transforms=transforms)
    assert_posterior(run(kernel, draws=1000, driver=driver, initial_params=start), MEAN_AND_RATE)


def test_potential_with_its_transforms():
    starts, potential_fn, transforms, _ = initialize_model(mean_and_rate, (Y,), num_chains=2)
    kernel = Langevin(potential_fn=potential_fn)
    mcmc = run(kernel, num_chains=2, initial_params=starts, transforms=transforms)
    assert_posterior(mcmc, MEAN_AND_RATE)


@each_backend
def test_progress_bar_reaches_its_end_and_can_be_hidden(backend, capsys):
    kernel = Langevin(standard_normal, backend=backend, thinning=1)
    MCMC(kernel, 10, 5, num_chains=2).run()
    assert "30/30" in capsys.readouterr().err
    MCMC(kernel, 10, 5, disable_progbar=True).run()
    assert capsys.readouterr().err == ""


def test_nuts_takes_pyros_path():
    options = {"draws": 5, "warmup": 5, "save_params": ["rate"]}
    theirs = seeded(NUTS(mean_and_rate), Y, driver=pyro.infer.MCMC, **options)
    assert_same(seeded(NUTS(mean_and_rate), Y, **options), theirs)


def press_ctrl_c_on(monkeypatch, owner, method, when):
    """Send a real SIGINT, once, as the method is entered with ``when(self)`` true."""
    original, once = getattr(owner, method), threading.Lock()

    def pressing(self, *args):
        if when(self) and once.acquire(blocking=False):
            signal.raise_signal(signal.SIGINT)
        return original(self, *args)

    monkeypatch.setattr(owner, method, pressing)


@pytest.fixture
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_that_lands_in_a_finaliser_is_not_lost(default_handler):
    class Doomed:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def hook(kernel, params, stage, step):
        if step == 5:
            Doomed()

    kernel = MetropolisHastings(standard_normal, backend="native", thinning=1)
    with pytest.warns(SamplingWarning, match="Interrupted"):
        run(kernel, draws=3 * 10**6, warmup=0, hook_fn=hook)


def test_a_programs_own_handler_of_ctrl_c_stays_in_charge(default_handler):
    presses = []

    def hook(kernel, params, stage, step):
        if (stage, step) == ("Sample", 5):
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, lambda *_: presses.append(1))
    mcmc = run(Langevin(standard_normal), hook_fn=hook, num_chains=1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert presses == [1]
    assert len(mcmc.get_samples()["x"]) == mcmc.num_samples > 6


@each_backend
@pytest.mark.usefixtures("default_handler")
class TestCtrlC:
    def test_in_warm_up_there_is_nothing_to_keep(self, backend, monkeypatch):
        # Unless native code stops in mid-call, this much thinning never ends.
        kernel = Langevin(standard_normal, backend=backend, thinning=10**15)
        press_ctrl_c_on(monkeypatch, Runner, "run", lambda chain: True)
        with pytest.raises(KeyboardInterrupt):
            run(kernel, num_chains=3, num_threads=2)
        assert_workers_end()
        assert not pyro.poutine.runtime._PYRO_STACK

    def test_in_sampling_the_draws_so_far_are_kept(self, backend, monkeypatch):
        kernel = MetropolisHastings(mean_and_rate, backend=backend, thinning=2)
        options = {"warmup": 0, "num_chains": 2}
        counts = {}

        def hook(kernel, params, stage, step):
            counts[stage] = step + 1

        def both_have_drawn(_):
            return len(counts) == 2 and min(counts.values()) >= 5

        press_ctrl_c_on(monkeypatch, chunks, "sample", both_have_drawn)
        pyro.set_rng_seed(1)
        with pytest.warns(SamplingWarning, match="Interrupted"):
            mcmc = run(kernel, Y, draws=10**7, hook_fn=hook, **options)
        kept = mcmc.get_samples(group_by_chain=True)
        count = kept["mu"].shape[1]
        assert 5 <= count < 10**7
        assert_same(kept, seeded(kernel, Y, draws=count, **options))
        assert to_arviz(mcmc, log_likelihood=False)["sample_stats"]["lp"].shape == (2, count)
