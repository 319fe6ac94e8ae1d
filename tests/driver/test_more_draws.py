"""``extend`` and ``target_ess``."""

import pickle

import arviz as az
import pyro
import pyro.distributions as dist
import pytest
from pyro.infer import NUTS

from pyro_samplers import MCMC, Langevin, MetropolisHastings, SamplingWarning, to_arviz
from pyro_samplers.driver import chunks
from pyro_samplers.proposals import RandomWalk
from tests.driver.splitting import assert_same_run, seeded
from tests.running import Y, each_backend, each_kernel, mean_and_rate, standard_normal


def slow_walk(scale=0.5):
    return MetropolisHastings(mean_and_rate, proposal=RandomWalk(scale), thinning=1)


@each_kernel
def test_extend_equals_a_longer_run(kernel_class):
    mcmc = seeded(kernel_class(mean_and_rate), Y, draws=100)
    mcmc.extend(99)
    mcmc.extend(1)
    assert mcmc.num_samples == 200
    assert_same_run(mcmc, seeded(kernel_class(mean_and_rate), Y, draws=200))
    mcmc.run(Y)
    assert mcmc.num_samples == 100


@each_backend
@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
def test_extend_after_ctrl_c_takes_up_each_chain_where_it_was_kept(backend, monkeypatch):
    kernel = Langevin(standard_normal, backend=backend, thinning=1)
    mcmc, draw = seeded(kernel, draws=5, warmup=0), chunks.sample

    def draw_and_lose(*args):
        chain, values = draw(*args)
        if chain.history.length > 6:
            raise KeyboardInterrupt
        return chain, values

    with monkeypatch.context() as patch, pytest.warns(SamplingWarning, match="Interrupted"):
        patch.setattr(chunks, "sample", draw_and_lose)
        mcmc.extend(20)
    mcmc.extend(30 - mcmc.num_samples)
    assert_same_run(mcmc, seeded(kernel, draws=30, warmup=0))


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
@each_backend
def test_a_hook_sees_warm_up_as_it_goes_and_may_stop_it(backend, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SECONDS", 0.0)
    kernel, steps = Langevin(standard_normal, backend=backend, thinning=1), []

    def hook(kernel, params, stage, step):
        steps.append(step)
        if len(steps) == 3:
            raise KeyboardInterrupt

    pyro.set_rng_seed(1)
    mcmc = MCMC(kernel, 10, 100, num_chains=1, hook_fn=hook, disable_progbar=True)
    with pytest.raises(KeyboardInterrupt):
        mcmc.run()
    progress = mcmc._chains.states[0].warmup
    assert progress.schedule and progress.draws_made > 0
    mcmc.extend(10 - mcmc.num_samples)
    assert_same_run(mcmc, seeded(kernel, draws=10, warmup=100, num_chains=1))


def test_hook_and_bar_go_on_from_the_last_draw(capsys):
    calls = []
    mcmc = MCMC(Langevin(standard_normal), 3, 2, hook_fn=lambda *call: calls.append(call[2:]))
    mcmc.run()
    mcmc.extend(2)
    assert calls == [("Warmup", 0), ("Warmup", 1), *[("Sample", step) for step in range(5)]]
    assert "7/7" in capsys.readouterr().err


@pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")
def test_run_goes_on_until_the_target_ess():
    mcmc = seeded(slow_walk(), Y, draws=200, target_ess=500, max_samples=10**5)
    ess = az.summary(to_arviz(mcmc))["ess_bulk"].min()
    assert mcmc.num_samples > 1000 and 500 <= ess < 2000
    assert_same_run(mcmc, seeded(slow_walk(), Y, draws=mcmc.num_samples))


def test_constant_elements_do_not_hold_a_run_up():
    def correlations():
        pyro.sample("factor", dist.LKJCholesky(3, 2.0))

    assert seeded(Langevin(correlations), draws=500, target_ess=200).num_samples == 500


@pytest.mark.parametrize("scale, limit, draws", [(0.01, None, 2000), (1e9, 333, 333)])
def test_run_stops_at_its_limit_and_warns(scale, limit, draws):
    with pytest.warns(SamplingWarning, match=f"stopped at max_samples={draws}"):
        mcmc = seeded(slow_walk(scale), Y, draws=100, target_ess=100, max_samples=limit)
    assert mcmc.get_samples()["mu"].shape == (2 * draws,)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"target_ess": -1}, "target_ess must be"),
        ({"max_samples": 500}, "Give that too"),
        ({"target_ess": 100, "max_samples": 5}, "max_samples must be an integer of at least 10"),
        ({"executor": 4}, "executor must be"),
        ({"checkpoint": True}, "path of a file"),
        ({"checkpoint_every": 0}, "checkpoint_every must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        MCMC(Langevin(standard_normal), 10, **options)


def test_only_live_chains_of_our_kernels_go_on():
    with pytest.raises(ValueError, match="not NUTS"):
        MCMC(NUTS(standard_normal), 10, target_ess=100)
    with pytest.raises(ValueError, match="not NUTS"):
        MCMC(NUTS(standard_normal), 10).extend(5)
    mcmc = seeded(Langevin(standard_normal), draws=10)
    copy = pickle.loads(pickle.dumps(mcmc))
    assert_same_run(copy, mcmc)
    with pytest.raises(RuntimeError, match="Call run before extend"):
        copy.extend(5)
