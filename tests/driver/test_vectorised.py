from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from benchmarks.batch_runs import SIZE, Energy
from pyro_samplers import MCMC, NUTS, SIR, Langevin, MetropolisHastings, PlainLangevin, Tempered
from pyro_samplers.chains.backend import Backend
from pyro_samplers.chains.runner import block_call
from pyro_samplers.chains.state import ChainState
from pyro_samplers.compiler import call_each, map_leaves, repeat, when
from pyro_samplers.compiler.pytrees import flatten
from pyro_samplers.diagnostics.warning import SamplingWarning
from pyro_samplers.driver import vectorised
from pyro_samplers.driver.vectorised.choice import sampler_for_chains
from pyro_samplers.kernels.sampler import build_sampler, read_model
from pyro_samplers.proposals import Mixture, Proposal, RandomWalk
from pyro_samplers.transitions import hooks, scalar, step_batch
from tests.checks import assert_mean, assert_moments, assert_posterior
from tests.running import MEAN_AND_RATE, Y, draws_of, mean_and_rate, run, standard_normal

pytestmark = pytest.mark.filterwarnings("ignore::pyro_samplers.diagnostics.warning.SamplingWarning")

CPU = torch.device("cpu")
MALA = partial(Langevin, num_steps=1)


def bowl(params):
    return params["x"].square().sum() / 2


def walk(model=standard_normal, proposal=None):
    return MetropolisHastings(model, proposal=proposal or RandomWalk(2.0), thinning=1)


def batch(kernel, *args, draws=20, warmup=0, num_chains=4, **options):
    options |= {"num_chains": num_chains, "vectorize": True}
    return run(kernel, *args, draws=draws, warmup=warmup, **options)


def is_vectorised(mcmc):
    return all(mcmc.diagnostics()["vectorised"].values())


def test_masked_loops_give_each_member_what_it_would_get_alone():
    def nested(x, count, limit):
        def body(x):
            x = repeat(count - 1, lambda x: 1.5 * x, x, until=lambda x: x > limit / 2)
            return when(x > 3, lambda x: x - 0.25, x + 1)

        return repeat(count, body, x, until=lambda x: x > limit)

    calls = [(scalar(1), scalar(n), scalar(limit)) for n in range(5) for limit in (0, 4, 30, 1e9)]
    assert call_each(nested, calls, CPU) == [nested(*args) for args in calls]


@pytest.mark.parametrize("kernel_class", [Langevin, NUTS, MetropolisHastings, SIR])
def test_a_batch_samples_the_posterior_with_a_step_size_for_each_chain(kernel_class):
    mcmc = batch(kernel_class(mean_and_rate, thinning=1), Y, draws=64, warmup=10, num_chains=24)
    assert is_vectorised(mcmc)
    assert_posterior(mcmc, MEAN_AND_RATE)
    if kernel_class is Langevin:
        assert len(set(mcmc.diagnostics()["step size"].values())) > 12


def two_modes(lower_by):
    def energy(params):
        x = params["x"]
        return -torch.logaddexp(-((x - 6) ** 2) / 2, -((x + 6) ** 2) / 2 - lower_by)

    return MALA(potential_fn=energy, thinning=1)


@pytest.fixture
def pilots(monkeypatch):
    """The chains that have been through a whole warm-up."""

    def noted(chain, runner):
        chain = warmup(chain, runner)
        found.extend([chain] * (not chain.warmup.schedule))
        return chain

    found, warmup = [], vectorised.warmup.warmup
    monkeypatch.setattr(vectorised.warmup, "warmup", noted)
    return found


def test_chains_share_a_pilots_tuning_but_stay_in_their_own_modes(pilots):
    starts = {"x": torch.tensor([5.0, -5.0]).repeat(8)}
    with pytest.warns(SamplingWarning, match="R-hat"):
        mcmc = batch(two_modes(0.0), draws=40, warmup=20, num_chains=16, initial_params=starts)
    assert torch.equal(draws_of(mcmc, "x").mean(1).sign(), starts["x"].sign()) and len(pilots) == 1


def test_chains_leave_a_negligible_mode_that_a_second_pilot_has_weighed(pilots):
    starts = {"x": torch.tensor([5.0, -5.0]).repeat(8)}
    mcmc = batch(two_modes(15.0), draws=40, warmup=20, num_chains=16, initial_params=starts)
    assert_posterior(mcmc, {"x": (6.0, 1.0)})
    assert 2 <= len(pilots) <= 3


def test_one_pilot_serves_starts_that_are_far_out_in_other_scales(pilots):
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1e4))
        sigma = pyro.sample("sigma", dist.LogNormal(0.0, 3.0))
        pyro.sample("y", dist.Normal(mu, sigma).expand(y.shape).to_event(1), obs=y)

    y = 300 + torch.randn(400)
    mcmc = batch(MALA(model, thinning=1), y, warmup=40, num_chains=16)
    assert_mean(draws_of(mcmc, "mu"), y.mean().item())
    assert len(pilots) == 1


def test_tempered_chains_keep_their_own_replicas(monkeypatch):
    def check(batcher, chains, pilot):
        seen.extend(chain.transition.replicas.position[0].item() for chain in chains.values())
        return chains, []

    seen = []
    monkeypatch.setattr(vectorised.warmup, "_burnt_in", check)
    batch(Tempered(MALA(standard_normal, thinning=1), num_temperatures=2), draws=1, warmup=1)
    assert len(set(seen)) == 4


@pytest.mark.parametrize("proposal", [RandomWalk(2.0, df=4), dist.Normal(0.0, 2.0)])
def test_chains_from_one_start_are_independent(proposal):
    starts = {"x": torch.zeros(64)}
    mcmc = batch(walk(proposal=proposal), draws=60, num_chains=64, initial_params=starts)
    x = draws_of(mcmc, "x")
    assert is_vectorised(mcmc)
    assert_mean(x[::2] * x[1::2], 0.0)


def test_step_batch_moves_each_row():
    _, plan, transition = build_sampler(
        MALA(standard_normal, step_size=1.0, backend="torch"), (), {}
    )
    states = map_leaves(lambda leaf: leaf.expand(2000, *leaf.shape), plan.density(plan.example))
    states, stats = step_batch(hooks.frozen(transition), states, 30)
    assert_moments(states.values[None], 0.0, 1.0)
    assert (stats.tests == 30).all()


@pytest.mark.parametrize("kernel_class", [MALA, PlainLangevin, MetropolisHastings, SIR])
def test_steps_stay_on_the_device_and_never_read_from_it(kernel_class):
    """A tensor on the meta device has no values to read, and does not mix with the CPU's."""
    has_meta_gamma = torch._C._dispatch_has_kernel_for_dispatch_key("aten::_standard_gamma", "Meta")
    if kernel_class in (MetropolisHastings, SIR) and not has_meta_gamma:
        pytest.skip("this torch cannot draw a gamma on the meta device")
    _, plan, transition = build_sampler(
        kernel_class(potential_fn=bowl, backend="torch"), (), {}, {"x": torch.ones(3)}
    )
    function, *args = block_call(ChainState(transition, plan.density(plan.example), 2), 2)
    (_, state), rows = call_each(function, [tuple(args)] * 3, torch.device("meta"))[0]
    assert all(leaf.is_meta for leaf in flatten((state, rows))[0])


def branching():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.factor("nothing", x * 0 if x > 0 else x - x)


class NumpyWalk(Proposal):
    symmetric = True

    def __init__(self):
        self.random = np.random.default_rng(0)

    def sample(self, current):
        return {"x": current["x"] + 2 * self.random.normal()}


@pytest.mark.parametrize(
    "kernel, cause",
    [
        (walk(branching), "vmap cannot run"),
        (walk(proposal=Mixture([RandomWalk(2.0), NumpyWalk()], [999, 1])), "outside torch"),
    ],
)
def test_what_does_not_suit_a_batch_goes_one_by_one(kernel, cause):
    with pytest.warns(SamplingWarning, match=cause):
        mcmc = batch(kernel, draws=150)
    assert not is_vectorised(mcmc)
    assert_posterior(mcmc, {"x": (0.0, 1.0)})


def test_a_failed_factorisation_rejects_only_its_own_chain():
    def positive(params):
        return torch.linalg.cholesky(params["x"].reshape(1, 1)).square().sum()

    kernel = MetropolisHastings(potential_fn=positive, proposal=RandomWalk(1.5), thinning=1)
    with pytest.warns(SamplingWarning, match="a batch failed"):
        mcmc = batch(kernel, draws=600, initial_params={"x": torch.full((4,), 20.0)})
    assert_mean(draws_of(mcmc, "x")[:, 200:], 1.0)


def test_hooks_ctrl_c_checkpoints_and_extend_leave_the_draws_as_they_were(tmp_path):
    def start(draws, **options):
        pyro.set_rng_seed(3)
        return batch(MALA(standard_normal, thinning=8), draws=draws, warmup=4, **options)

    def interrupt(kernel, params, stage, step):
        if (stage, step) == ("Sample [1]", 9):
            seen.append(params["x"])
            raise KeyboardInterrupt

    seen, whole = [], draws_of(start(24), "x")
    stopped = start(24, hook_fn=interrupt, checkpoint=tmp_path / "run")
    assert torch.equal(draws_of(stopped, "x"), whole[:, :16]) and seen == [whole[1, 9]]
    resumed = start(19, checkpoint=tmp_path / "run")
    resumed.extend(5)
    assert torch.equal(draws_of(resumed, "x"), whole) and is_vectorised(resumed)


def chosen(kernel, chains):
    posterior = read_model(kernel, (), {}, {"x": torch.zeros(SIZE)})
    backend = Backend.first(kernel.requested_backend, posterior.target)
    return sampler_for_chains(kernel, posterior, backend, chains, None)


@pytest.mark.parametrize(
    "width, chains, backend, expected",
    [(512, 256, "auto", True), (8, 256, "auto", False), (8, 16, "torch", True)]
    + [(8, 4, "torch", False)],
)
def test_auto_batches_many_chains_unless_native_code_is_faster(width, chains, backend, expected):
    kernel = MALA(potential_fn=Energy(width), backend=backend)
    sampler, batching = chosen(kernel, chains)
    assert (batching == "") == expected
    assert sampler.plan.compiled.native == (backend == "auto" and not expected)


def test_auto_returns_to_native_code_if_vmap_refuses():
    energy = Energy(512)

    def in_place(params):
        return energy({"x": torch.zeros(SIZE).copy_(params["x"])})

    kernel = MALA(potential_fn=in_place)
    sampler, batching = chosen(kernel, 256)
    assert sampler.plan.compiled.native and "vmap cannot run" in batching


def test_bad_options_name_the_cause():
    with pytest.raises(ValueError, match="vectorize must be"):
        MCMC(walk(), 10, vectorize="yes")
    with pytest.raises(ValueError, match="on the torch back end"):
        MCMC(Langevin(standard_normal, backend="native"), 10, vectorize=True)
    with pytest.raises(ValueError, match="runs the chains here"), ThreadPoolExecutor(1) as pool:
        MCMC(walk(), 10, vectorize=True, executor=pool)
    with pytest.raises(ValueError, match="not NUTS"):
        MCMC(pyro.infer.NUTS(standard_normal), 10, vectorize=True)
